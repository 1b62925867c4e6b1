"""One model that `evaluate` was given, made ready to be judged alone or beside a baseline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

from torch import Tensor, nn

from selfhealing._internal.models.prepared import preparation_of, runnable
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.registry.threats import without_target
from selfhealing.api.errors import InputError
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Amounts
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.identity import digest
from selfhealing.harness.evaluation.assessment import Assessment, Candidate
from selfhealing.harness.evaluation.by_row import ByRow, whole_or_by_row
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import (
    Evaluation,
    attack_options,
    check_all_apply,
    modality_for,
    refuse_attack_options,
)
from selfhealing.harness.evaluation.several_inputs import SeveralInputs
from selfhealing.harness.evaluation.worst import worst_case
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import modality_kind
from selfhealing.harness.inputs.outside import Arguments, as_tensors
from selfhealing.harness.inputs.published import pretrained, read_to_test
from selfhealing.harness.inputs.table_threats import UNIT
from selfhealing.harness.inputs.texts import reads_text
from selfhealing.harness.inputs.threats import aimed, parse_threat, settings_of


@dataclass(frozen=True)
class Entrant:
    """One of the caller's models, with the data and the threat as it reads them."""

    assessment: Assessment
    models: list[nn.Module]
    """The model comes last, after its undefended one if it is healed."""
    present: Callable[[Any], Any] | None
    """Turns a batch of inputs back into the form of the caller's data."""

    @classmethod
    def of(
        cls, arguments: Arguments, options: Mapping[str, Any], input: int | str | None, seed: int
    ) -> "Entrant":
        """Read the model, the data and the threat, and refuse them if they don't go together."""
        if isinstance(arguments.model, str | PathLike):
            arguments = replace(arguments, model=pretrained(arguments.model))
        task = options["task"] and build("task", options["task"], PredictionTask)
        amounts = options["tolerance"] is not None or isinstance(task, Amounts)
        arguments = as_tensors(arguments, amounts)
        options = {**options, "bounds": arguments.bounds}
        if arguments.regresses and not task:
            options["task"] = Amounts()
        model = runnable(arguments.model)
        models = [model.model, model] if isinstance(model, Healed) else [model]
        with frozen(model, seed):
            data, classes = _data_and_classes(arguments, model)
            if _has_no_threat(arguments, model, options):
                refuse_attack_options({**options, "target": arguments.target, "input": input})
                return cls._without_threat(models, data, options, seed, classes)
            modality = modality_for(model, options)
            threat = parse_threat(modality.threat(arguments.threat))
            check_all_apply(options, threat, arguments.target)
            threat = aimed(threat, arguments.target)
            if several := SeveralInputs.of(data, input):
                modality, data, threat = several.packed(modality, model, threat)
                models = list(map(several.adapter, models))
            samples, ordinary = modality.read(data, models[-1]), None
            if fixed := modality.fixed_set(model, without_target(threat), arguments.classes):
                samples, ordinary = modality.read(fixed, model), samples
        assessment = Assessment(modality, samples, threat, seed, classes, ordinary)
        assessment.check(models[0])
        present = several.unpacked if several else arguments.present or _to_device_of(data)
        return cls(assessment, models, present)

    @classmethod
    def _without_threat(
        cls,
        models: list[nn.Module],
        data: Any,
        options: Mapping[str, Any],
        seed: int,
        classes: Sequence[str],
    ) -> "Entrant":
        """Read data that nothing will change. It may then have any range, sizes and inputs."""
        if isinstance(options["bounds"], Mapping):
            raise InputError("bounds by column need a threat: give eps, or leave them out")
        if options["bounds"] is UNIT:
            options = {key: value for key, value in options.items() if key != "bounds"}
        modality = modality_for(models[-1], options)
        if isinstance(modality, Evaluation):
            data = whole_or_by_row(data, models[0])
        if isinstance(data, ByRow):
            modality, models = data.suited(modality), list(map(data.adapter, models))
            data = data.data
        modality = modality.without_threat(models[0], data)
        assessment = Assessment(modality, modality.read(data, models[-1]), None, seed, classes)
        assessment.check(models[0])
        return cls(assessment, models, None)

    def run(self) -> Result:
        """Evaluate the model. If it is healed, its undefended model is the baseline."""
        names = ("the model", "the healed model")
        return self.assessment.run(list(map(Candidate, names, self.models)))[-1]

    def run_against(self, baseline: "Entrant") -> Result:
        """Evaluate the model beside another, on the same samples."""
        if self._test_digest() != baseline._test_digest():
            raise InputError(
                "the baseline reads other inputs or labels from this data than the model does, so "
                "they can't be paired: give both the same (inputs, labels)"
            )
        old = Candidate("the baseline", baseline.models[-1], modality=baseline.assessment.modality)
        result = self.assessment.run([old, Candidate("the model", self.models[-1])])[-1]
        assert result.baseline is not None
        old_result = baseline._with_undefended_examples(result.baseline)
        result = replace(result, baseline=old_result, named_baseline=True)
        return self._with_undefended_examples(result)

    def _test_digest(self) -> str:
        return digest(self.assessment.samples, settings_of(self.assessment.threat))

    def _with_undefended_examples(self, result: Result) -> Result:
        """Lower `result` to what also survives a healed model's usual evaluation.

        That one tries the examples of its own undefended model, which a named baseline displaces.
        """
        if len(self.models) == 1 or result.corrupted or not result.threat:
            return result
        usual = self.run()
        # `oblivious` keeps its meaning: the accuracy on the named baseline's examples.
        table = usual.samples.drop(columns=usual.samples.filter(like="oblivious").columns)
        table = table.join(result.samples.filter(like="oblivious"))
        return worst_case([result, replace(usual, samples=table, baseline=None)], result.threat)


def _has_no_threat(arguments: Arguments, model: nn.Module, options: Mapping[str, Any]) -> bool:
    """Say whether nothing is to be attacked. On texts, the attacks' own options name a threat."""
    if arguments.threat is not None:
        return False
    _, kind = modality_kind(model, options["tokenizer"] is not None)
    return not (kind.default_threats and any(map(kind.has_option, attack_options(options))))


def _data_and_classes(arguments: Arguments, model: nn.Module) -> tuple[Any, Sequence[str]]:
    """Return the test data, read if it is a path or a name, and the names of the classes."""
    undefended = model.model if isinstance(model, Healed) else model
    if isinstance(arguments.data, str | PathLike) and not reads_text(model):
        # A healed model was fitted on the training part, even of data that came without parts.
        return read_to_test(undefended, arguments.data, whole=undefended is model)
    published = getattr(getattr(model, "config", None), "id2label", {})
    classes = arguments.classes or preparation_of(undefended).labels or list(published.values())
    return arguments.data, classes


def _to_device_of(data: Any) -> Callable[[Any], Any] | None:
    """Return the function that moves a batch to where the caller's inputs are, if in a tensor."""
    if isinstance(data, tuple | list) and isinstance(data[0], Tensor):
        return partial(Tensor.to, device=data[0].device)
    return None
