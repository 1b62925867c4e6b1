"""Fitting a text controller's weights on attacks against the closed loop, as it stands."""

from collections.abc import Sequence
from math import ceil
from time import monotonic
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Samples
from selfhealing.api.options import Number, with_default
from selfhealing.api.reader import Reader, TextTarget, Tokens
from selfhealing.api.scores import task_loss
from selfhealing.api.text import Rewriter, Texts, TextTrainer
from selfhealing.plugins.attacks.text.edits import Edits
from selfhealing.plugins.trainers.erm import STEP_PASSES
from selfhealing.plugins.trainers.fine_tuning import FineTuningLoop

_ROUND = 128
"""Texts that are attacked together, between updates."""
_DEFAULT_MOST_TEXTS = 2048
"""The most texts to attack, with neither `samples` nor `minutes`."""
_UNLIMITED_TEXTS = 10**9
"""So many that the time budget ends training first."""
_EDITS_QUERIES, _OTHER_QUERIES = 2, 50
"""The default queries per text. The first try of `edits` changes all the words that it may."""


class AttackRounds(TextTrainer):
    """In rounds: attack some texts, then train on those. Only weights that need a gradient move."""

    attack: Any = "edits"
    """The attack's name or table, or a list of those that take turns. `heal` gives its threat."""
    queries: PositiveInt | None = None
    """Each attack's queries per text, unless its own table gives them. The default is 2 for
    `edits` and `synonyms`, whose first try changes all the words that it may, and else 50."""
    samples: PositiveInt | None = None
    """The texts to attack in all. The default is one pass over at most 2,048 or, with `minutes`,
    as many as there is time for."""
    minutes: Number | None = Field(default=None, gt=0)
    """The time budget. With one, the result depends on the machine's speed."""
    clean_share: Number = Field(default=0.25, ge=0, le=1)
    """The share of each round's texts that is also trained on unchanged."""
    batch_size: PositiveInt = 16
    """Texts per step."""
    learning_rate: Number = Field(default=1e-3, gt=0)
    """The optimiser's step size."""

    def texts_to_attack(self, available: int) -> int:
        """Return how many texts are attacked in all, unless the time budget ends training first."""
        if self.samples:
            return self.samples
        return _UNLIMITED_TEXTS if self.minutes else min(available, _DEFAULT_MOST_TEXTS)

    def passes(self, model: nn.Module, samples: Samples) -> float:
        """Count each text's queries, one gradient for the attack, and the training steps."""
        per_text = (self.queries or _EDITS_QUERIES) + STEP_PASSES * (2 + self.clean_share)
        return self.texts_to_attack(len(samples)) * per_text

    def train(self, model: Reader, data: Texts) -> None:
        specs = self.attack if isinstance(self.attack, list | tuple) else [self.attack]
        attacks = [self._with_few_queries(build("attack", spec, Rewriter)) for spec in specs]
        for attack in attacks:
            attack.check()
        _RoundsLoop(self, model, data, attacks).run()

    def backward(self, reader: Reader, rows: Sequence[Tokens], labels: Tensor) -> Tensor:
        with TextTarget.rough(reader).precision():
            loss = task_loss(reader.forward(rows), labels)
        loss.backward()
        return loss.detach()

    def _with_few_queries(self, attack: Any) -> Any:
        """Return `attack` with training's few queries, unless it sets its own number."""
        default = _EDITS_QUERIES if isinstance(attack, Edits) else _OTHER_QUERIES
        return with_default(attack, "queries", self.queries or default)


class _RoundsLoop(FineTuningLoop):
    """A fine-tuning loop in which each epoch is one round of attack and training."""

    label = "Fitting against the threat"

    def __init__(
        self, trainer: AttackRounds, reader: Reader, data: Texts, attacks: Sequence[Rewriter]
    ) -> None:
        self.round_size = min(_ROUND, len(data), trainer.samples or _ROUND)
        super().__init__(
            trainer, reader, data, ceil(trainer.texts_to_attack(len(data)) / self.round_size)
        )
        self.options, self.attacks, self.started = trainer, attacks, monotonic()
        self.waiting = torch.zeros(0).long()
        """The rows that this pass over the data has yet to attack."""
        self.most_rounds = self.epochs

    def draw_examples(self) -> Texts:
        if len(self.waiting) < self.round_size:
            self.waiting = torch.randperm(len(self.data))
        chosen = self.data.take(self.waiting[: self.round_size])
        self.waiting = self.waiting[self.round_size :]
        attack = self.attacks[self.epoch % len(self.attacks)]
        rewritten = attack.rewrite(TextTarget.rough(self.reader), chosen.texts, chosen.labels)
        clean = chosen.take(torch.arange(round(self.options.clean_share * self.round_size)))
        if self.options.minutes:  # plan as many rounds as fit at the pace so far
            seconds_per_round = (monotonic() - self.started) / (self.epoch + 0.6)
            affordable_rounds = int(60 * self.options.minutes / seconds_per_round)
            self.epochs = max(self.epoch + 1, min(self.most_rounds, affordable_rounds))
        return Texts.of([*rewritten, *clean.texts], torch.cat([chosen.labels, clean.labels]))

    def state_dict(self) -> dict[str, Any]:
        plan = [self.waiting, self.epochs, monotonic() - self.started]
        return {**super().state_dict(), "plan": plan}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.waiting, self.epochs, spent = state["plan"]
        self.started = monotonic() - spent
