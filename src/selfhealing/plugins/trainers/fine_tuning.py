"""The training loop's batches and steps for texts."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from selfhealing.api.reader import Reader, Tokens
from selfhealing.api.scores import placement
from selfhealing.api.text import Texts
from selfhealing.plugins.trainers.loop import TrainingLoop

_SORTED_BATCHES = 20
"""Texts are sorted by length within this many batches: enough to spare most of the padding."""
_WARM_UP = 0.1
"""The share of training over which the learning rate rises, as is usual for transformers."""


class TextSteps(Protocol):
    """What the loop needs of a text trainer."""

    @property
    def batch_size(self) -> int: ...

    @property
    def learning_rate(self) -> float: ...

    def backward(self, reader: Reader, rows: Sequence[Tokens], labels: Tensor) -> Tensor:
        """Accumulate one batch's gradient, and return its loss."""


class FineTuningLoop(TrainingLoop):
    """Trains the weights that need a gradient, under a rate that rises and falls linearly."""

    label = "Fine-tuning"

    def __init__(self, trainer: TextSteps, reader: Reader, data: Texts, epochs: int) -> None:
        self.weights = {
            name: weight for name, weight in reader.model.named_parameters() if weight.requires_grad
        }
        super().__init__(reader.model, torch.optim.AdamW(self.weights.values()), epochs)
        self.trainer, self.reader, self.data = trainer, reader, data
        self.examples, self.tokens = data, list[Tokens]()

    def draw_examples(self) -> Texts:
        """Return the texts of the epoch that begins."""
        raise NotImplementedError

    def draw_batches(self) -> list[Tensor]:
        """Draw the epoch's texts, and return shuffled batches of texts of similar length."""
        self.model.eval()
        self._set_examples(self.draw_examples())
        batch_size = self.trainer.batch_size
        lengths = torch.tensor([len(tokens["input_ids"]) for tokens in self.tokens])
        batches: list[Tensor] = []
        for pool in torch.randperm(len(lengths)).split(_SORTED_BATCHES * batch_size):
            by_length = pool[lengths[pool].argsort(stable=True)].split(batch_size)
            batches += [by_length[index] for index in torch.randperm(len(by_length))]
        return batches

    def step(self, rows: Tensor) -> Tensor:
        rising, falling = self.done / _WARM_UP, (1 - self.done) / (1 - _WARM_UP)
        self.optimiser.param_groups[0]["lr"] = self.trainer.learning_rate * min(rising, falling)
        self.optimiser.zero_grad()
        labels = self.examples.labels[rows].to(placement(self.model)[0])
        loss = self.trainer.backward(
            self.reader, [self.tokens[row] for row in rows.tolist()], labels
        )
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimiser.step()
        return loss

    def identity(self) -> tuple[Any, Any]:
        return (self.trainer, self.data, self.reader.encode(self.data.texts[:64])), None

    def state_dict(self) -> dict[str, Any]:
        """Return the state without the frozen weights, which are most of the model."""
        attacked = self.examples is not self.data
        return {
            **super().state_dict(),
            "model": {**self.weights, **dict(self.model.named_buffers())},
            "examples": [self.examples.texts, self.examples.labels] if attacked else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        texts, labels = state["examples"] or (self.data.texts, self.data.labels)
        self._set_examples(Texts.of([tuple(text) for text in texts], labels))

    def _set_examples(self, examples: Texts) -> None:
        self.examples, self.tokens = examples, self.reader.encode(examples.texts)
