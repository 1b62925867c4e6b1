"""`evaluate`: clean, oblivious and robust accuracy, with a verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor, nn

from selfhealing._models.prepared import preparation_of, runnable
from selfhealing._registry.lookup import Spec
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Modality
from selfhealing.api.options import parse
from selfhealing.api.threat import Bounds
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import Effort, Evaluation, check_all_apply
from selfhealing.harness.evaluation.several_inputs import SeveralInputs
from selfhealing.harness.evaluation.submit import Assessment, Candidate
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import modality_kind
from selfhealing.harness.inputs.outside import Given, as_tensors
from selfhealing.harness.inputs.published import pretrained, read_for
from selfhealing.harness.inputs.table_threats import UNIT
from selfhealing.harness.inputs.texts import reads_text
from selfhealing.harness.inputs.threats import aimed, named_threat, parse_threat


def evaluate(
    model: Any,
    data: Any,
    *,
    norm: str | None = None,
    eps: Any = None,
    threat: Spec | Sequence[Spec] | None = None,
    target: Any = None,
    bounds: Bounds | Mapping[str, Any] = UNIT,
    attacks: Sequence[Spec] | None = None,
    effort: Effort = "standard",
    curve: bool = False,
    rho: float | None = None,
    planted: bool = False,
    tolerance: float | None = None,
    ignore_index: int | None = None,
    input: int | str | None = None,
    batch_size: int | None = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> Result:
    """Attack `model` on `data`, and report what survives.

    Args:
        model: A module, which is left as it was found; a function from a batch of arrays or
            strings to their scores; a fitted estimator or `Pipeline` of scikit-learn, XGBoost or
            LightGBM; or the path of an ONNX or `.pt2` file.
        data: A pair of tensors or arrays, a Dataset or a DataLoader; for a language model,
            (texts, labels). A path or a data set's name stands for its test part. If it has no
            parts, all of it is used or, for a healed model, the fifth that `heal` left out.
        norm: With `eps`: `"linf"` (the default), `"l2"`, `"l1"` or `"l0"`.
        eps: The budget, in the data's own units: a number, a fraction such as `"8/255"`, or an
            array that broadcasts over a sample. A budget of 0 fixes a value. For a DataFrame,
            a mapping from column names, as `bounds` may be too.
        threat: In place of `norm` and `eps`: a threat's table, such as
            `{"name": "patch", "size": 5}`, a corruption such as `"blur"`,
            or a list of threats that a sample must all survive.
        target: The class that the attacker must reach, or one for each sample.
        bounds: The range of valid input values, as two numbers or arrays, or None if it has none.
        attacks: Attacks to run in place of the default suite.
        effort: `"quick"`, `"standard"` or `"thorough"`, for the default suite and for
            attacks that have such an option.
        curve: Also find each sample's least perturbation, for `Result.curve`.
        rho: Also measure `probabilistic`: the share of samples that are right on all but this
            fraction of uniformly random perturbations.
        planted: Also test whether the attacks find adversarial inputs that are known to exist.
        tolerance: With amounts as labels, the largest error that still counts as right.
        ignore_index: With masks as labels, the value of pixels that don't count, if not 255.
        input: For a model with several inputs, the position or key of the one to attack.
        batch_size: Samples per pass. The default suits the input's size.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        seed: The same seed gives the same result on the same hardware and number of threads.
    """
    threat = named_threat(norm, eps, threat)
    model = pretrained(model) if isinstance(model, str | PathLike) else model
    given = Given(model, data, threat, bounds, target)
    given = as_tensors(given, tolerance is not None)
    model, data, bounds, target = runnable(given.model), given.data, given.bounds, given.target
    options = {"bounds": bounds, "attacks": attacks, "effort": effort, "curve": curve, "rho": rho}
    options |= {"planted": planted, "batch_size": batch_size, "tokenizer": tokenizer}
    options |= {"tolerance": tolerance, "ignore_index": ignore_index}
    plain = model.model if isinstance(model, Healed) else model
    config = getattr(model, "config", None)
    with frozen(model, seed):
        classes: Sequence[str] = given.classes or preparation_of(plain).labels or ()
        classes = classes or list(getattr(config, "id2label", {}).values())
        if isinstance(data, str | PathLike) and not reads_text(model):
            splits = read_for(plain, data)
            data, classes = (plain is model and splits.undivided) or splits.test, splits.classes
        modality = modality_for(model, options)
        parsed = parse_threat(modality.threat(given.threat))
        check_all_apply(options, parsed, target)
        parsed = aimed(parsed, target)
        models = [model.model, model] if isinstance(model, Healed) else [model]
        if several := SeveralInputs.of(data, input):
            modality, data, parsed = several.packed(modality, model, parsed)
            models = [several.adapter(each) for each in models]
        samples = modality.read(data, model)
    names = ("the model", "the healed model")
    candidates = [Candidate(name, each) for name, each in zip(names, models, strict=False)]
    assessment = Assessment(modality, samples, parsed, seed, classes)
    assessment.check(models[0])
    result = assessment.run(candidates)[-1]
    first = data[0] if isinstance(data, tuple | list) else None
    if present := several.unpacked if several else given.present:
        return _presented(result, present)
    return _presented(result, lambda x: x.to(first.device)) if isinstance(first, Tensor) else result


def modality_for(model: nn.Module, options: Mapping[str, Any]) -> Modality:
    """The modality of the model's inputs, with those of `options` that it takes."""
    name, kind = modality_kind(model, options.get("tokenizer") is not None)
    defaults = Evaluation().model_dump()
    for key, value in options.items():
        if key not in kind.model_fields and not _same(value, defaults.get(key)):
            raise InputError(f"{key} doesn't apply to {name}")
    taken = {key: value for key, value in options.items() if key in kind.model_fields}
    return parse(kind, taken).bound(model)


def _same(value: Any, default: Any) -> bool:
    return bool(np.array_equal(value, default)) if default else value is None or value is False


def _presented(result: Result, present: Callable[[Any], Any]) -> Result:
    baseline = result.baseline and _presented(result.baseline, present)
    return replace(result, present=present, baseline=baseline)
