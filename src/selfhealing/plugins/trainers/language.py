"""Fine-tuning a language model with LoRA (Hu et al., 2022): plain, on attacks, or by FreeLB."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, cast

import torch
from peft import LoraConfig, get_peft_model
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing.api.options import Number, Plugin
from selfhealing.api.reader import Reader, TextTarget, Tokens
from selfhealing.api.scores import placement, task_loss
from selfhealing.api.text import Rewriter, Texts
from selfhealing.plugins.trainers.loop import TrainingLoop

_SORTED_BATCHES = 20
"""Texts are sorted by length within this many batches: enough to spare most of the padding."""
_WARM_UP = 0.1
"""The share of training over which the learning rate rises, as is usual for transformers."""


class LoRA(Plugin):
    """Trains the head and a low-rank update of every linear layer, then merges the updates."""

    epochs: PositiveInt = 3
    batch_size: PositiveInt = 32
    learning_rate: Number = Field(default=5e-4, gt=0)
    """The peak rate of AdamW, on a one-cycle schedule."""
    rank: PositiveInt = 8

    def fine_tune(self, reader: Reader, data: Texts, attack: Callable[[Any], Rewriter]) -> None:
        names = [name for name, _ in reader.model.named_children()]
        heads = [n for n in names if n != getattr(reader.model, "base_model_prefix", "")]
        heads = [n for n in heads if any(True for _ in reader.model.get_submodule(n).parameters())]
        settings = LoraConfig(
            r=self.rank,
            lora_alpha=2 * self.rank,
            target_modules="all-linear",
            task_type="SEQ_CLS",
            modules_to_save=heads,
        )
        adapted: Any = get_peft_model(cast(Any, reader.model), settings)
        try:
            _FineTuningLoop(self, replace(reader, model=adapted), data, attack).run()
        finally:
            adapted.merge_and_unload().eval().zero_grad()

    def examples(
        self, reader: Reader, data: Texts, attack: Callable[[Any], Rewriter], epoch: int
    ) -> Texts:
        """The texts of one epoch."""
        return data

    def backward(self, reader: Reader, rows: Sequence[Tokens], labels: Tensor) -> Tensor:
        """Accumulate one batch's gradient, and return its loss."""
        loss = task_loss(reader.forward(rows), labels)
        loss.backward()
        return loss.detach()


class _FineTuningLoop(TrainingLoop):
    label = "Fine-tuning"

    def __init__(
        self, trainer: LoRA, reader: Reader, data: Texts, attack: Callable[[Any], Rewriter]
    ) -> None:
        self.weights = {k: v for k, v in reader.model.named_parameters() if v.requires_grad}
        super().__init__(reader.model, torch.optim.AdamW(self.weights.values()), trainer.epochs)
        self.trainer, self.reader, self.data, self.attack = trainer, reader, data, attack
        self.examples, self.tokens = data, list[Tokens]()

    def draw_batches(self) -> list[Tensor]:
        """Shuffled, but of like length."""
        self.model.eval()
        self._use(self.trainer.examples(self.reader, self.data, self.attack, self.epoch))
        size, batches = self.trainer.batch_size, list[Tensor]()
        lengths = torch.tensor([len(each["input_ids"]) for each in self.tokens])
        for pool in torch.randperm(len(lengths)).split(_SORTED_BATCHES * size):
            alike = pool[lengths[pool].argsort(stable=True)].split(size)
            batches += [alike[at] for at in torch.randperm(len(alike))]
        return batches

    def step(self, rows: Tensor) -> Tensor:
        share = min(self.done / _WARM_UP, (1 - self.done) / (1 - _WARM_UP))
        self.optimiser.param_groups[0]["lr"] = self.trainer.learning_rate * share
        self.optimiser.zero_grad()
        labels = self.examples.labels[rows].to(placement(self.model)[0])
        loss = self.trainer.backward(self.reader, [self.tokens[n] for n in rows.tolist()], labels)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimiser.step()
        return loss

    def identity(self) -> tuple[Any, Any]:
        return (self.trainer, self.data, self.reader.encode(self.data.texts[:64])), None

    def state_dict(self) -> dict[str, Any]:
        """Without the frozen weights, which are most of the model."""
        attacked = self.examples is not self.data
        return {
            **super().state_dict(),
            "model": {**self.weights, **dict(self.model.named_buffers())},
            "examples": [self.examples.texts, self.examples.labels] if attacked else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        texts, labels = state["examples"] or (self.data.texts, self.data.labels)
        self._use(Texts.of([tuple(text) for text in texts], labels))

    def _use(self, examples: Texts) -> None:
        self.examples, self.tokens = examples, self.reader.encode(examples.texts)


class AttackTraining(LoRA):
    """Adds an attack's outputs to the training texts (Yoo and Qi, 2021)."""

    attack: str | dict[str, Any] = "edits"
    """The attack's name or table. The dissertation uses `a2t`."""
    share: Number = Field(default=0.2, gt=0, le=1)
    """The share of the training texts that is attacked afresh in each epoch."""
    clean_epochs: NonNegativeInt = 1
    """Epochs before the first attack. The last epoch is always attacked."""

    def examples(
        self, reader: Reader, data: Texts, attack: Callable[[Any], Rewriter], epoch: int
    ) -> Texts:
        attacker = attack(self.attack)
        if not epoch:
            attacker.check()
        if epoch < min(self.clean_epochs, self.epochs - 1):
            return data
        chosen = data.take(torch.randperm(len(data))[: ceil(self.share * len(data))])
        found = attacker.rewrite(TextTarget(reader), chosen.texts, chosen.labels)
        return Texts.of([*data.texts, *found], torch.cat([data.labels, chosen.labels]))


class FreeLB(LoRA):
    """Zhu et al., 2020: ascent on the token embeddings, keeping every step's weight gradient."""

    steps: PositiveInt = 3
    eps: Number = Field(default=0.3, ge=0)
    """The radius of a text's perturbation, in the Frobenius norm."""
    step_size: Number = Field(default=0.1, gt=0)

    def backward(self, reader: Reader, rows: Sequence[Tokens], labels: Tensor) -> Tensor:
        real = reader.collate(rows)["attention_mask"][..., None]
        shift = reader.no_shift(rows).uniform_(-1, 1) * real
        shift = shift * self.eps / (real.sum(1, keepdim=True) * shift.shape[2]).sqrt()
        losses = []
        for _ in range(self.steps):
            with reader.shifted(shift.requires_grad_()):
                loss = task_loss(reader.forward(rows), labels) / self.steps
            loss.backward()
            losses.append(loss.detach())
            slope = shift.grad * real if shift.grad is not None else 0 * shift
            ahead = self.step_size * slope / slope.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
            shift = (shift.detach() + ahead).renorm(2, 0, self.eps)
        return torch.stack(losses).sum()
