"""`evaluate`: clean, oblivious and robust accuracy, with a verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

from torch import Tensor, nn

from selfhealing._internal.models.prepared import preparation_of, runnable
from selfhealing._internal.registry.lookup import Spec
from selfhealing._internal.registry.threats import from_test, threat_settings, without_target
from selfhealing.api.errors import InputError
from selfhealing.api.threat import Bounds, Precomputed
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.identity import digest
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import (
    Effort,
    check_all_apply,
    modality_for,
)
from selfhealing.harness.evaluation.several_inputs import SeveralInputs
from selfhealing.harness.evaluation.submit import Assessment, Candidate
from selfhealing.harness.evaluation.worst import worst_case
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.groups import read_groups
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
    baseline: Any = None,
    groups: Any = None,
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
            or a list of threats that a sample must all survive. On texts it is an attack, or a
            fixed adversarial set such as `{"data": {"name": "texts", "path": "hard.csv"}}`.
        target: The class that the attacker must reach, or one for each sample.
        baseline: Another model, of any of those kinds, to compare with by a paired test. Each
            also meets the other's adversarial examples. A healed model's default is its own
            undefended model.
        groups: The group of each sample, for `Result.by_group`: a sequence, a table of several
            columns to combine, or the name of a column of the inputs.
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
    options = {"bounds": bounds, "attacks": attacks, "effort": effort, "curve": curve, "rho": rho}
    options |= {"planted": planted, "batch_size": batch_size, "tokenizer": tokenizer}
    options |= {"tolerance": tolerance, "ignore_index": ignore_index}
    given = Given(model, data, threat, bounds, target)
    own = _Entry.of(given, options, input, seed)
    if groups is not None:
        sets = isinstance(own.assessment.threat, Precomputed)
        if own.assessment.ordinary or (sets and not from_test(own.assessment.threat)):
            raise InputError("this threat brings samples of its own, which groups doesn't describe")
        groups = read_groups(groups, data, len(own.assessment.samples))
    if baseline is None or (isinstance(model, Healed) and baseline is model.model):
        result = own.run()
    else:
        result = own.against(_Entry.of(replace(given, model=baseline), options, input, seed))
    return _presented(result, own.present, groups)


@dataclass(frozen=True)
class _Entry:
    """One of the caller's models, with the data and the threat as it reads them."""

    assessment: Assessment
    models: list[nn.Module]
    """The model comes last, after its undefended one if it is healed."""
    present: Callable[[Any], Any] | None

    @classmethod
    def of(
        cls, given: Given, options: Mapping[str, Any], input: int | str | None, seed: int
    ) -> "_Entry":
        if isinstance(given.model, str | PathLike):
            given = replace(given, model=pretrained(given.model))
        given = as_tensors(given, options["tolerance"] is not None)
        model, data, target = runnable(given.model), given.data, given.target
        options = {**options, "bounds": given.bounds}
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
            samples, ordinary = modality.read(data, model), None
            if fixed := modality.fixed_set(model, without_target(parsed), given.classes):
                samples, ordinary = modality.read(fixed, model), samples
        assessment = Assessment(modality, samples, parsed, seed, classes, ordinary)
        assessment.check(models[0])
        present = several.unpacked if several else given.present
        if not present and isinstance(data, tuple | list) and isinstance(data[0], Tensor):
            present = partial(Tensor.to, device=data[0].device)
        return cls(assessment, models, present)

    def run(self) -> Result:
        names = ("the model", "the healed model")
        return self.assessment.run(list(map(Candidate, names, self.models)))[-1]

    def against(self, other: "_Entry") -> Result:
        ours, theirs = self.assessment, other.assessment
        if digest(ours.samples, threat_settings(ours.threat)) != digest(
            theirs.samples, threat_settings(theirs.threat)
        ):
            raise InputError(
                "the baseline reads other inputs or labels from this data than the model does, so "
                "they can't be paired: give both the same (inputs, labels)"
            )
        old = Candidate("the baseline", other.models[-1], modality=theirs.modality)
        result = ours.run([old, Candidate("the model", self.models[-1])])[-1]
        assert result.baseline is not None
        result = replace(result, baseline=other._no_higher(result.baseline), named_baseline=True)
        return self._no_higher(result)

    def _no_higher(self, result: Result) -> Result:
        """A healed model must also survive the examples of its own undefended model."""
        if len(self.models) == 1 or result.corrupted:
            return result
        usual, table = self.run(), result.samples
        kept = usual.samples.drop(columns=usual.samples.filter(like="oblivious").columns)
        usual = replace(usual, samples=kept.join(table.filter(like="oblivious")), baseline=None)
        return worst_case([result, usual], result.threat)


def _presented(result: Result, present: Callable[[Any], Any] | None, groups: Any) -> Result:
    samples = result.samples if groups is None else result.samples.assign(group=groups)
    baseline = result.baseline and _presented(result.baseline, present, groups)
    return replace(result, samples=samples, present=present or result.present, baseline=baseline)
