"""A study's language model and texts."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from selfhealing._registry.lookup import build, describe
from selfhealing._torch.state import seeded
from selfhealing.api.data import Samples
from selfhealing.api.text import Rewriter, Texts, TextSplits, label_name
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.files import behaviour
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.text_fit import fit_text
from selfhealing.harness.inputs.labels import columns_by_name
from selfhealing.harness.inputs.threats import without_target
from selfhealing.harness.kinds.robustness import text_measures
from selfhealing.harness.kinds.robustness.experiment import TextDefence, TextRobustness
from selfhealing.harness.kinds.robustness.subject import Subject
from selfhealing.harness.modalities.text.modality import TextModality, TextThreat
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.training.cache import train_once


class TextSubject(Subject):
    def __init__(self, experiment: TextRobustness, run: Run, kept: dict[str, Any]) -> None:
        self.experiment, self.kept, data = experiment, kept, experiment.data.texts()
        trainer, seed = experiment.trainer, experiment.seed
        with seeded(seed):
            self.reader = reader = experiment.model.reader(data.classes, trainer is not None)
        self.model, self.classes = reader.model.to(run.device).eval(), reader.names
        self.modality, self.trained = TextModality(tokenizer=reader.tokenizer), trainer is not None
        data = self._matched(data)
        if data.undivided and trainer is None and not experiment.defences:
            data = replace(data, test=data.undivided)
        self.texts = self._subset(data.test, experiment.samples)
        self.test, self.ids = self.modality.read(self.texts, self.model), self.texts.ids
        self.fitting = self._subset(data.train, experiment.fit_samples)
        tokens = reader.tokenizer.get_vocab(), reader.encode(self.texts.texts[:64]), reader.longest
        if trainer is not None:
            attack = partial(build, "attack", protocol=Rewriter)
            train = partial(trainer.fine_tune, reader, data.train, attack)
            train_once(self.model, train, seed, trainer, data.train, tokens)
        # On all test texts, since a small subset can't show that the labels are in another order.
        self.modality.check(self.model, self.modality.read(data.test, self.model), None)
        self.identity = [tokens, behaviour(self.model, None)[0].half()]

    def attacks(self) -> str:
        used = [each for threat in self.experiment.threats for each in threat.attacks]
        names = dict.fromkeys(describe("attack", each)["name"] for each in used)
        return ", ".join(names) or "a fixed set of adversarial texts"

    def fit(self, defence: TextDefence) -> Healed:
        tokenizer, seed = self.reader.tokenizer, self.experiment.seed
        return fit_text(self.model, self.fitting, tokenizer, defence, seed, self.kept)

    def overhead(self, healed: Healed) -> float:
        return text_measures.overhead(self.reader, healed, self.texts.texts)

    def fixed_set(self, threat: TextThreat) -> tuple[Samples, Tensor] | None:
        if threat.data is None:
            return None
        data = self._matched(threat.data.texts())
        texts = self._subset(data.undivided or data.test, self.experiment.samples)
        return self.modality.read(texts, self.model), texts.ids

    def details(self, model: nn.Module, threat: Any, result: Result) -> dict[str, Any]:
        if not isinstance(model, Healed):
            return {}
        found: dict[str, Any] = {"fit": model.summary()}
        if without_target(threat).attacks:
            found["layers"] = text_measures.error_by_layer(
                self.reader, model, self.texts.texts, result
            )
            found["texts"] = text_measures.examples(result, self.classes)
        return found

    def _matched(self, data: TextSplits) -> TextSplits:
        columns = columns_by_name(data.classes, list(map(label_name, self.classes)), data.ordered)
        return data.relabelled(columns, self.classes)

    def _subset(self, texts: Texts, count: int | None) -> Texts:
        return texts if count is None else texts.split(count, self.experiment.seed)[0]
