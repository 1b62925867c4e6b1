"""Fine-tuning a language model with LoRA (Hu et al., 2022): plain, on attacks, or by FreeLB."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from typing import Any, cast

import torch
from peft import LoraConfig, get_peft_model
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing._internal.registry.lookup import build
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.api.reader import Reader, TextTarget, Tokens
from selfhealing.api.scores import task_loss
from selfhealing.api.text import Rewriter, Texts, TextTrainer
from selfhealing.plugins.models.label_words import LabelWords
from selfhealing.plugins.trainers.fine_tuning import FineTuningLoop


class LoRA(TextTrainer):
    """Trains the head and a low-rank update of every linear layer, then merges the updates."""

    epochs: PositiveInt = 3
    """Passes over the texts."""
    batch_size: PositiveInt = 32
    """Texts per step."""
    learning_rate: Number = Field(default=5e-4, gt=0)
    """The peak rate of AdamW, on a one-cycle schedule."""
    rank: PositiveInt = 8
    """The rank of each update."""

    def train(self, model: Reader, data: Texts) -> None:
        reader = model
        if any(isinstance(module, LabelWords) for module in reader.model.modules()):
            raise InputError("a model that answers in label words has no head to fine-tune")
        backbone = getattr(reader.model, "base_model_prefix", "")
        heads = [
            name
            for name, child in reader.model.named_children()
            if name != backbone and list(child.parameters())
        ]
        settings = LoraConfig(
            r=self.rank,
            lora_alpha=2 * self.rank,
            target_modules="all-linear",
            task_type="SEQ_CLS",
            modules_to_save=heads,
        )
        adapted: Any = get_peft_model(cast(Any, reader.model), settings)
        try:
            _LoRALoop(self, replace(reader, model=adapted), data).run()
        finally:
            adapted.merge_and_unload().eval().zero_grad()

    def examples(self, reader: Reader, data: Texts, epoch: int) -> Texts:
        """Return the texts of one epoch."""
        return data

    def backward(self, reader: Reader, rows: Sequence[Tokens], labels: Tensor) -> Tensor:
        """Accumulate one batch's gradient, and return its loss."""
        with TextTarget.rough(reader).precision():
            loss = task_loss(reader.forward(rows), labels)
        loss.backward()
        return loss.detach()


class _LoRALoop(FineTuningLoop):
    def __init__(self, trainer: LoRA, reader: Reader, data: Texts) -> None:
        super().__init__(trainer, reader, data, trainer.epochs)
        self.options = trainer

    def draw_examples(self) -> Texts:
        return self.options.examples(self.reader, self.data, self.epoch)


class AttackTraining(LoRA):
    """Adds an attack's outputs to the training texts (Yoo and Qi, 2021)."""

    attack: str | dict[str, Any] = "edits"
    """The attack's name or table. The dissertation uses `a2t`."""
    share: Number = Field(default=0.2, gt=0, le=1)
    """The share of the training texts that is attacked afresh in each epoch."""
    clean_epochs: NonNegativeInt = 1
    """Epochs before the first attack. The last epoch is always attacked."""

    def examples(self, reader: Reader, data: Texts, epoch: int) -> Texts:
        attacker = build("attack", self.attack, Rewriter)
        if not epoch:
            attacker.check()
        if epoch < min(self.clean_epochs, self.epochs - 1):
            return data
        chosen = data.take(torch.randperm(len(data))[: ceil(self.share * len(data))])
        target = TextTarget.rough(reader)
        rewritten = attacker.rewrite(target, chosen.texts, chosen.labels)
        return Texts.of([*data.texts, *rewritten], torch.cat([data.labels, chosen.labels]))


class FreeLB(LoRA):
    """Zhu et al., 2020: ascent on the token embeddings, keeping every step's weight gradient."""

    steps: PositiveInt = 3
    """Ascent steps for each batch."""
    eps: Number = Field(default=0.3, ge=0)
    """The radius of a text's perturbation, in the Frobenius norm."""
    step_size: Number = Field(default=0.1, gt=0)
    """The size of each ascent step."""

    def backward(self, reader: Reader, rows: Sequence[Tokens], labels: Tensor) -> Tensor:
        mask = reader.collate(rows)["attention_mask"][..., None]
        shift = reader.no_shift(rows).uniform_(-1, 1) * mask
        shift = shift * self.eps / (mask.sum(1, keepdim=True) * shift.shape[2]).sqrt()
        losses = []
        for _ in range(self.steps):
            with reader.shifted(shift.requires_grad_()):
                loss = task_loss(reader.forward(rows), labels) / self.steps
            loss.backward()
            losses.append(loss.detach())
            gradient = shift.grad * mask if shift.grad is not None else 0 * shift
            step = (
                self.step_size * gradient / gradient.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
            )
            shift = (shift.detach() + step).renorm(2, 0, self.eps)
        return torch.stack(losses).sum()
