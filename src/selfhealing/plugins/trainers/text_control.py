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
        return self.samples or (10**9 if self.minutes else min(available, 2048))

    def passes(self, model: nn.Module, samples: Samples) -> float:
        """Count each text's queries, one gradient for the attack, and the training steps."""
        return self.texts_to_attack(len(samples)) * (
            (self.queries or 2) + STEP_PASSES * (2 + self.clean_share)
        )

    def train(self, model: Reader, data: Texts) -> None:
        specs = self.attack if isinstance(self.attack, list | tuple) else [self.attack]
        attacks = [self._cheap(build("attack", spec, Rewriter)) for spec in specs]
        for each in attacks:
            each.check()
        _RoundsLoop(self, model, data, attacks).run()

    def backward(self, reader: Reader, rows: Sequence[Tokens], labels: Tensor) -> Tensor:
        with TextTarget.rough(reader).precision():
            loss = task_loss(reader.forward(rows), labels)
        loss.backward()
        return loss.detach()

    def _cheap(self, attack: Any) -> Any:
        queries = self.queries or (2 if isinstance(attack, Edits) else 50)
        return with_default(attack, "queries", queries)


class _RoundsLoop(FineTuningLoop):
    """Each of its epochs is one round."""

    label = "Fitting against the threat"

    def __init__(
        self, trainer: AttackRounds, reader: Reader, data: Texts, attacks: Sequence[Rewriter]
    ) -> None:
        self.size = min(_ROUND, len(data), trainer.samples or _ROUND)
        super().__init__(
            trainer, reader, data, ceil(trainer.texts_to_attack(len(data)) / self.size)
        )
        self.options, self.attacks, self.started = trainer, attacks, monotonic()
        self.waiting, self.rounds = torch.zeros(0).long(), self.epochs

    def draw_examples(self) -> Texts:
        if len(self.waiting) < self.size:
            self.waiting = torch.randperm(len(self.data))
        chosen, self.waiting = self.data.take(self.waiting[: self.size]), self.waiting[self.size :]
        attack = self.attacks[self.epoch % len(self.attacks)]
        found = attack.rewrite(TextTarget.rough(self.reader), chosen.texts, chosen.labels)
        clean = chosen.take(torch.arange(round(self.options.clean_share * self.size)))
        if self.options.minutes:  # plan as many rounds as fit at the pace so far
            pace = (monotonic() - self.started) / (self.epoch + 0.6)
            fit = int(60 * self.options.minutes / pace)
            self.epochs = max(self.epoch + 1, min(self.rounds, fit))
        return Texts.of([*found, *clean.texts], torch.cat([chosen.labels, clean.labels]))

    def state_dict(self) -> dict[str, Any]:
        plan = [self.waiting, self.epochs, monotonic() - self.started]
        return {**super().state_dict(), "plan": plan}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.waiting, self.epochs, spent = state["plan"]
        self.started = monotonic() - spent
