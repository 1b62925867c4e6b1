"""An experiment's language model and texts."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.registry.lookup import build, describe, installed
from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import parse
from selfhealing.api.text import TextModel, Texts, TextTrainer
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.evaluation.setup import Setup
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer, healer_of
from selfhealing.harness.inputs.shorthands import as_table
from selfhealing.harness.text.modality import TextModality, TextThreat
from selfhealing.harness.text.reading import as_samples, matched_texts
from selfhealing.harness.training.cache import train_once

_TIMED, _EXAMPLES = 16, 5


class TextSetup(Setup):
    default_threats, traced = ("edits",), 48

    def __init__(self, experiment: Any, device: torch.device, kept: dict[str, Any]) -> None:
        self.experiment, texts, trainer = experiment, experiment.data.texts(), experiment.trainer
        with seeded(experiment.seed):
            self.reader = reader = experiment.model.reader(texts.classes, trainer is not None)
        self.model, texts = reader.model.to(device).eval(), matched_texts(texts, reader.names)
        self.modality = TextModality(tokenizer=reader.tokenizer)
        train, test, whole = texts.train, texts.test, texts.undivided
        undivided = as_samples(whole) if whole else None
        self.data = Splits(as_samples(train), as_samples(test), texts.classes, None, undivided)
        self.identity = [
            reader.tokenizer.get_vocab(),
            reader.encode(test.texts[:64]),
            reader.longest,
        ]
        self.train = trainer and partial(self._train, train)
        if trainer is None:
            self._check_order()

    def _train(self, texts: Texts) -> None:
        trainer, seed = self.experiment.trainer, self.experiment.seed
        train = partial(trainer.train, self.reader, texts)
        train_once(self.model, train, seed, trainer, texts, self.identity)
        self._check_order()

    def _check_order(self) -> None:
        """On all test texts, since a small subset can't show that labels are in another order."""
        self.modality.check(self.model, self.data.test, None)

    @classmethod
    def healer(cls) -> Healer:
        return healer_of(TextModality())

    @classmethod
    def built_model(cls, spec: Any) -> Any:
        """Any name that isn't a plugin's is a Hugging Face model's."""
        table = as_table(spec)
        if not installed().has("model", str(table.get("name"))):
            table |= {"name": "huggingface-text", "id": table.get("name")}
        return build("model", table, TextModel)

    @classmethod
    def threat(cls, spec: Any) -> Any:
        table = isinstance(spec, Mapping) and "name" not in spec
        return parse(
            TextThreat, spec if table else {"attacks": spec if isinstance(spec, list) else [spec]}
        )

    @classmethod
    def check_keys(cls, experiment: Any) -> None:
        for key, default in Evaluation():
            if getattr(experiment, key) != default:
                raise InputError(f"{key} doesn't apply to texts, whose attacks are their threats")
        if not isinstance(experiment.trainer, TextTrainer | None):
            raise InputError("trainer: a language model needs 'lora', 'lora-at' or 'freelb'")
        labels = [threat.settings["label"] for threat in experiment.threats]
        if repeated := next((each for each in labels if labels.count(each) > 1), None):
            raise InputError(
                f"two threats are called {repeated!r}: write {{label = ..., attacks = [...]}}"
            )

    def attacks(self) -> str:
        used = [each for threat in self.experiment.threats for each in threat.attacks]
        names = dict.fromkeys(describe("attack", each)["name"] for each in used)
        return ", ".join(names) or "a fixed set of adversarial texts"

    def timed(self, test: Samples) -> tuple[Any, float]:
        return self.reader.encode(test.take(slice(_TIMED))[0]), 8

    def details(
        self, healed: Healed, result: Result, states: Mapping[str, list[Tensor]]
    ) -> dict[str, Any]:
        """The first few texts that an attack broke, and the errors that Theorem 4.2.1 predicts."""
        names, broken = self.data.classes, result.samples[result.samples["broken_by"] != ""]
        texts = [
            {key: row[key] for key in ("text", "adversarial")}
            | {"label": names[row["label"]], "answer": names[row["adversarial_prediction"]]}
            for row in broken.head(_EXAMPLES).to_dict("records")
        ]
        errors = predicted_errors(healed.law, states["clean"][0], states["attacked"][0])
        return {"texts": texts, "layers": {"predicted": errors} if errors else {}}


def predicted_errors(law: Any, clean: Tensor, attacked: Tensor) -> list[float]:
    """Theorem 4.2.1's relative error at each site, from the states at the first.

    The part of the first error that lies off the subspace shrinks by αₜ at each site. A law
    without subspaces or gains has no prediction.
    """
    basis = getattr(law.projections[0], "basis", None)
    if basis is None or (gains := getattr(law, "gains", None)) is None:
        return []
    error = attacked - clean
    inside, size = (error @ basis).square().sum(1), clean.norm(dim=1).clamp(min=1e-12)
    outside = (error.square().sum(1) - inside).clamp(min=0)
    left = accumulate((1 - float(gain) for gain in gains), mul)
    return [float(((inside + each**2 * outside).sqrt() / size).nanmean()) for each in left]
