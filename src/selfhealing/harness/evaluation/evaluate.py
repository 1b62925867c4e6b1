"""`evaluate`: clean, oblivious and robust accuracy, with a verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from selfhealing._internal.registry.lookup import Spec
from selfhealing.api.errors import InputError
from selfhealing.api.fault import Fault
from selfhealing.api.threat import Bounds
from selfhealing.harness.evaluation.entrant import Entrant
from selfhealing.harness.evaluation.faults import DRAWS, fault_rows, one_draw
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import (
    Effort,
)
from selfhealing.harness.healing.faults import read_faults, with_fault
from selfhealing.harness.healing.heal import check_can_be_healed, heal
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.groups import read_groups
from selfhealing.harness.inputs.outside import Arguments
from selfhealing.harness.inputs.published import read_to_test
from selfhealing.harness.inputs.table_threats import UNIT
from selfhealing.harness.inputs.texts import reads_text
from selfhealing.harness.inputs.threats import named_threat

_ALSO_FOR_HEALING = ("task", "tolerance", "ignore_index", "tokenizer", "batch_size")


def evaluate(
    model: Any,
    data: Any,
    *,
    norm: str | None = None,
    eps: Any = None,
    threat: Spec | Sequence[Spec] | None = None,
    target: Any = None,
    baseline: Any = None,
    faults: Spec | Sequence[Spec] | None = None,
    draws: int | None = None,
    heal_on: Any = None,
    groups: Any = None,
    bounds: Bounds | Mapping[str, Any] = UNIT,
    attacks: Sequence[Spec] | None = None,
    effort: Effort = "standard",
    curve: bool = False,
    rho: float | None = None,
    planted: bool = False,
    task: Spec | None = None,
    tolerance: float | None = None,
    ignore_index: int | None = None,
    input: int | str | None = None,
    batch_size: int | None = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> Result:
    """Attack `model` on `data`, and report what survives.

    With neither `eps` nor a `threat`, nothing is attacked. The result then has the accuracy or the
    error on `data` as it is, by class and by group, and the paired test against the baseline.

    Args:
        model: A module, which is left as it was found; a function from a batch of arrays or
            strings to their scores; a fitted estimator or `Pipeline` of scikit-learn, XGBoost or
            LightGBM; or the path of an ONNX or `.pt2` file.
        data: A pair of tensors or arrays, a Dataset or a DataLoader; for a language model,
            (texts, labels). A path or a data set's name stands for its test part. If it has no
            parts, all of it is used or, for a healed model, the fifth that `heal` left out.
            Without a threat, the inputs may be a list of arrays of different sizes.
        norm: With `eps`: `"linf"` (the default), `"l2"`, `"l1"` or `"l0"`.
        eps: The budget, in the data's own units: a number, a fraction such as `"8/255"`, or an
            array that broadcasts over a sample. A budget of 0 fixes a value. For a DataFrame,
            a mapping from column names, as `bounds` may be too.
        threat: In place of `norm` and `eps`: a threat's table, such as
            `{"name": "patch", "size": 5}`, a corruption such as `"blur"`,
            or a list of threats that a sample must all survive. On texts it is an attack, or a
            fixed adversarial set such as `{"data": {"name": "texts", "path": "hard.csv"}}`.
        target: The class that the attacker must reach, or one for each sample.
        baseline: Another model, of any of those kinds, to compare with by a paired test. Each
            also meets the other's adversarial examples. A healed model's default is its own
            undefended model.
        faults: Faults in the weights, such as `{"name": "rounding", "bits": [8, 4, 3]}`, or a list
            of them. `Result.by_fault` and `Result.plot` then give each faulty copy's figure.
        draws: The number of faulty copies for each random fault. The default is 3.
        heal_on: Other samples than `data`, on which each faulty copy is also healed, with `model`
            as the reference.
        groups: The group of each sample, for `Result.by_group`: a sequence, a table of several
            columns to combine, or the name of a column of the inputs.
        bounds: The range of valid input values, as two numbers or arrays, or None if it has none.
            The default applies only under a threat.
        attacks: Attacks to run in place of the default suite.
        effort: `"quick"`, `"standard"` or `"thorough"`, for the default suite and for
            attacks that have such an option.
        curve: Also find each sample's least perturbation, for `Result.curve`.
        rho: Also measure `probabilistic`: the share of samples that are right on all but this
            fraction of uniformly random perturbations.
        planted: Also test whether the attacks find adversarial inputs that are known to exist.
        task: What the labels and the outputs mean, and so what a wrong answer is: a plugin of your
            own, or `classes`, `several-labels`, `amounts` or `masks`, which the labels show.
        tolerance: With amounts as labels, the largest error that still counts as right. Without
            it and without a threat, the measure is the mean absolute error.
        ignore_index: With masks as labels, the value of pixels that don't count, if not 255.
        input: For a model with several inputs, the position or key of the one to attack.
        batch_size: Samples per pass. The default suits the input's size.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        seed: The same seed gives the same result on the same hardware and number of threads.
    """
    threat = named_threat(norm, eps, threat)
    options = {
        "bounds": bounds,
        "attacks": attacks,
        "effort": effort,
        "curve": curve,
        "rho": rho,
        "planted": planted,
        "batch_size": batch_size,
        "tokenizer": tokenizer,
        "task": task,
        "tolerance": tolerance,
        "ignore_index": ignore_index,
    }
    arguments = Arguments(model, data, threat, bounds, target)
    if faults is None and (draws is not None or heal_on is not None):
        raise InputError("draws and heal_on are for faults in the weights: give faults")
    if faults is not None:
        if threat is not None or attacks is not None:
            raise InputError("faults take no threat: attack a copy that with_fault has made")
        faults, arguments = read_faults(faults), _read_once(arguments, heal_on)
    entrant = Entrant.of(arguments, options, input, seed)
    if groups is not None:
        if entrant.assessment.has_own_samples:
            raise InputError("this threat brings samples of its own, which groups doesn't describe")
        groups = read_groups(groups, data, len(entrant.assessment.samples))
    if baseline is None or (isinstance(model, Healed) and baseline is model.model):
        result = entrant.run()
    else:
        other = Entrant.of(replace(arguments, model=baseline), options, input, seed)
        result = entrant.run_against(other)
    if faults is not None:
        measure = partial(_with_fault, arguments, options, heal_on, seed)
        draws = DRAWS if draws is None else draws
        rows = fault_rows(faults, draws, seed, result.are_shares, measure)
        result = replace(result, faults=list(rows))
    return _presented(result, entrant.present, groups)


def _read_once(arguments: Arguments, heal_on: Any) -> Arguments:
    """Read data from a path now, so that the healthy, faulty and healed models share samples."""
    model, data = arguments.model, arguments.data
    check_can_be_healed(model)
    if not isinstance(data, str | PathLike) or reads_text(model):
        return arguments
    is_shared = (
        isinstance(heal_on, str | PathLike) and Path(heal_on).resolve() == Path(data).resolve()
    )
    samples, classes = read_to_test(model, data, whole=not is_shared)
    return replace(arguments, data=samples, classes=tuple(classes))


def _with_fault(
    arguments: Arguments,
    options: Mapping[str, Any],
    heal_on: Any,
    seed: int,
    fault: Fault,
    draw_seed: int,
) -> dict[str, Any]:
    """Evaluate one faulty copy of the model and, if there are samples for that, heal it."""
    model = with_fault(arguments.model, fault, draw_seed)
    if heal_on is not None:
        shared = {key: options[key] for key in _ALSO_FOR_HEALING}
        model = heal(model, heal_on, reference=arguments.model, seed=seed, **shared)
    result = Entrant.of(replace(arguments, model=model), options, None, seed).run()
    if not isinstance(model, Healed):
        return one_draw(result.clean, None, {})
    assert result.baseline is not None
    return one_draw(result.baseline.clean, result.clean, model.summary())


def _presented(result: Result, present: Callable[[Any], Any] | None, groups: Any) -> Result:
    """Give the result and its baseline the samples' groups, and the data's own form of inputs."""
    samples = result.samples if groups is None else result.samples.assign(group=groups)
    baseline = result.baseline and _presented(result.baseline, present, groups)
    return replace(result, samples=samples, present=present or result.present, baseline=baseline)
