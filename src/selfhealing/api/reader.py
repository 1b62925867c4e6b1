"""A transformers classifier with its tokenizer, as a function of texts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.criterion import Criterion
from selfhealing.api.scores import class_scores, placement

Text = tuple[str, ...]
"""One text, or a pair such as a premise and a hypothesis."""
Tokens = Mapping[str, Sequence[int]]
"""One text's `input_ids` and the like, without padding."""

_MOST_CACHED = 200_000


@dataclass(frozen=True)
class Reader:
    model: nn.Module
    tokenizer: Any

    @property
    def config(self) -> Any:
        return getattr(self.model, "config", None)

    @property
    def names(self) -> list[str]:
        """The model's own name for each class."""
        named = getattr(self.config, "id2label", None) or {}
        return [str(named[index]) for index in sorted(named)] if len(named) > 1 else ["0", "1"]

    @property
    def longest(self) -> int:
        """Texts are cut at this many tokens."""
        own: int = self.tokenizer.model_max_length
        room = getattr(self.config, "max_position_embeddings", 0)
        room = room if room > 2 else 514
        return own if own <= room else room - 2  # RoBERTa's positions start at 2

    def tokenized(self, texts: Sequence[Text], **options: Any) -> Any:
        columns = map(list, zip(*texts, strict=True))
        return self.tokenizer(*columns, truncation=True, max_length=self.longest, **options)

    def encode(self, texts: Sequence[Text]) -> list[Tokens]:
        rows: list[Tokens] = []
        for start in range(0, len(texts), 256):
            found = self.tokenized(texts[start : start + 256], return_attention_mask=False)
            rows += [
                dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)
            ]
        # A decoder's tokenizer turns an empty text into no token at all.
        blank = {"input_ids": [self.tokenizer.eos_token_id or 0]}
        return [r if r["input_ids"] else {key: blank.get(key, [0]) for key in r} for r in rows]

    def collate(self, rows: Sequence[Tokens]) -> dict[str, Tensor]:
        """A batch, padded on the right to its own longest text."""
        length = max(len(row["input_ids"]) for row in rows)
        fill = {"input_ids": getattr(self.config, "pad_token_id", None) or 0}
        rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
        return {
            key: torch.tensor(
                [[*row[key], *[fill.get(key, 0)] * (length - len(row[key]))] for row in rows],
                device=placement(self.model)[0],
            )
            for key in rows[0]
        }

    def batches(self, rows: Sequence[Tokens], padded: bool = True) -> Iterator[list[int]]:
        """Positions in `rows`, grouped by like length; without `padded`, by equal length."""
        lengths = [len(row["input_ids"]) for row in rows]
        room = 1024 if placement(self.model)[0].type == "cpu" else 8192
        if getattr(self.config, "pad_token_id", 0) is None:  # it can't find its last token
            room = 1
        order = sorted(range(len(rows)), key=lengths.__getitem__)
        for _, group in groupby(order, lambda row: padded or lengths[row]):
            batch: list[int] = []
            for row in group:
                if batch and (len(batch) + 1) * lengths[row] > room:
                    yield batch
                    batch = []
                batch.append(row)
            yield batch

    def forward(self, rows: Sequence[Tokens]) -> Tensor:
        """Differentiable class scores of one batch."""
        return class_scores(self.model(**self.collate(rows)))

    @torch.no_grad()
    def scores(self, rows: Sequence[Tokens]) -> Tensor:
        """Class scores on the CPU, in the order of `rows`."""
        groups = list(self.batches(rows))
        found = torch.cat([self.forward([rows[row] for row in group]).cpu() for group in groups])
        return found[torch.tensor([row for group in groups for row in group]).argsort()]

    @contextmanager
    def shifted(self, shift: Tensor) -> Iterator[None]:
        """Add `shift`, of shape (batch, tokens, features), to the token embeddings."""
        with self.embeddings.register_forward_hook(lambda _module, _args, found: found + shift):
            yield

    @property
    def embeddings(self) -> Any:
        return self.model.get_input_embeddings()  # type: ignore[operator]

    def no_shift(self, rows: Sequence[Tokens]) -> Tensor:
        weight: Tensor = self.embeddings.weight
        return weight.new_zeros(len(rows), max(len(r["input_ids"]) for r in rows), weight.shape[1])


@dataclass
class TextTarget:
    """The model under attack: batched, padded per batch, and cached by token."""

    reader: Reader
    slack: float | None = None
    """If set, passes run in bfloat16, and again in full where the top two scores are this close."""
    forward: int = 0
    backward: int = 0
    criterion: Criterion = field(default_factory=Criterion)
    _cache: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def scores(self, texts: Sequence[Text]) -> Tensor:
        if len(self._cache) > _MOST_CACHED:
            self._cache.clear()
        rows = self.reader.encode(texts)
        keys = [tuple(row["input_ids"]) for row in rows]
        if new := {k: row for k, row in zip(keys, rows, strict=True) if k not in self._cache}:
            self._cache.update(zip(new, self._computed(list(new.values())), strict=True))
        return torch.stack([self._cache[key] for key in keys])

    def margins(self, texts: Sequence[Text], labels: Tensor) -> Tensor:
        """Positive where the model is wrong."""
        return self.criterion.margin(self.scores(texts), labels)

    def gradients(self, texts: Sequence[Text], labels: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each text's position, and its margin's gradient as (tokens, embedding features)."""
        rows = self.reader.encode(texts)
        for group in self.reader.batches(rows):
            batch = [rows[row] for row in group]
            shift = self.reader.no_shift(batch).requires_grad_()
            with torch.enable_grad(), self.reader.shifted(shift), self.precision():
                scores, own = self.reader.forward(batch), labels[group].to(shift.device)
                loss = self.criterion.margin(scores, own).sum()
                slopes = torch.autograd.grad(loss, shift)[0] if loss.requires_grad else 0 * shift
            self.forward, self.backward = self.forward + len(group), self.backward + len(group)
            for row, slope in zip(group, slopes.detach().float().nan_to_num().cpu(), strict=True):
                yield row, slope[: len(rows[row]["input_ids"])]

    def precision(self) -> torch.autocast:
        device = placement(self.reader.model)[0].type
        return torch.autocast(device, torch.bfloat16, enabled=self.slack is not None)

    def _computed(self, rows: Sequence[Tokens]) -> Tensor:
        with self.precision():
            scores = self.reader.scores(rows)
        self.forward += len(rows)
        if self.slack is not None:
            close = (scores.topk(2, dim=1).values.diff().abs() < self.slack).nonzero()[:, 0]
            if len(close):
                scores[close] = self.reader.scores([rows[row] for row in close.tolist()])
                self.forward += len(close)
        return scores
