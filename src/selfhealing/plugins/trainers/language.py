"""Fine-tuning a language model with LoRA (Hu et al., 2022): plain, on attacks, or by FreeLB."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, cast

import torch
from peft import LoraConfig, get_peft_model
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.progress import track
from selfhealing.api.reader import Reader, TextTarget, Tokens
from selfhealing.api.scores import placement, task_loss
from selfhealing.api.text import Rewriter, Texts

_SORTED_BATCHES = 20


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
            self._descend(replace(reader, model=adapted), data, attack)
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

    def _descend(self, reader: Reader, data: Texts, attack: Callable[[Any], Rewriter]) -> None:
        weights = [each for each in reader.model.parameters() if each.requires_grad]
        optimiser, device = torch.optim.AdamW(weights), placement(reader.model)[0]
        for epoch in range(self.epochs):
            texts = self.examples(replace(reader, model=reader.model.eval()), data, attack, epoch)
            rows, total = reader.encode(texts.texts), torch.zeros((), device=device)
            reader.model.train()
            batches = list(self._batches(rows))
            for step, batch in enumerate(track(batches, f"Fine-tuning, epoch {epoch + 1}")):
                done = (epoch + (step + 0.5) / len(batches)) / self.epochs
                optimiser.param_groups[0]["lr"] = self.learning_rate * min(
                    done / 0.1, (1 - done) / 0.9
                )
                optimiser.zero_grad()
                total += self.backward(
                    reader, [rows[n] for n in batch], texts.labels[batch].to(device)
                )
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
                optimiser.step()
            if not total.isfinite():
                raise InputError(f"training diverged in epoch {epoch + 1}: lower learning_rate")

    def _batches(self, rows: Sequence[Tokens]) -> Iterator[list[int]]:
        """Shuffled, but of like length, which spares most of the padding."""
        for pool in torch.randperm(len(rows)).split(_SORTED_BATCHES * self.batch_size):
            order = sorted(pool.tolist(), key=lambda row: len(rows[row]["input_ids"]))
            for at in torch.randperm(ceil(len(order) / self.batch_size)).tolist():
                yield order[at * self.batch_size : (at + 1) * self.batch_size]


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
