"""A transformers classifier with its tokenizer, as a function of texts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.language.prompt import Prompt
from selfhealing._internal.language.sentences import network_of, run_on_tokens, sentence_vectors
from selfhealing._internal.torch.fast import can_lower_precision, in_bfloat16
from selfhealing.api.criterion import Criterion
from selfhealing.api.errors import InputError
from selfhealing.api.scores import class_scores, placement, score_tensor
from selfhealing.api.tasks import Classes

Text = tuple[str, ...]
"""One text, or a pair such as a premise and a hypothesis."""
Tokens = Mapping[str, Sequence[int]]
"""One text's `input_ids` and the like, without padding."""

_MOST_CACHED = 200_000
_SMALLEST_ROUGH = 10**6
"""A model with fewer weights than this gains nothing from bfloat16."""


@runtime_checkable
class WordDefence(Protocol):
    """A part of a healed model that mends words before the model reads them, and lets them vote."""

    @property
    def reads_in_context(self) -> bool:
        """Whether it reads a word by the rest of its text, and runs only mended texts again."""

    @property
    def speller(self) -> Callable[[Sequence[int]], tuple[Sequence[int], Sequence[int]]]:
        """`respelled` for a part of a text, which needn't fit the model as a whole text must."""

    def respelled(self, ids: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """Return the ids that the model gets for `ids`, and each one's position in `ids`."""

    def tally(self, rows: Sequence[Sequence[int]]) -> Tensor | None:
        """Return the votes of each row of mended ids, as (rows, classes), if words vote at all."""


@dataclass(frozen=True)
class Reader:
    """Encodes, batches and scores texts for one model."""

    model: nn.Module
    tokenizer: Any
    """A tokenizer, or a `Prompt` around one."""
    batch_size: int | None = None
    """The most texts in a pass. The default goes by their length."""
    embeds: bool = False
    """Whether the model gives each text a vector, which then takes the place of its scores."""
    generates: bool = False
    """Whether it predicts each next token. A text's score is then their mean log-probability."""
    opaque: ClassVar[bool] = False
    """Whether scores are all that it gives: no tokens, and no gradient."""

    @property
    def plain_tokenizer(self) -> Any:
        return self.tokenizer.tokenizer if isinstance(self.tokenizer, Prompt) else self.tokenizer

    @cached_property
    def _defence(self) -> WordDefence | None:
        parts = self.model.modules()
        return next((part for part in parts if isinstance(part, WordDefence)), None)

    @property
    def respells(self) -> bool:
        """Whether a defence changes the tokens before the model reads them."""
        return self._defence is not None

    @property
    def reads_in_context(self) -> bool:
        """Whether that defence may read a part of a text otherwise than it reads the whole."""
        return self._defence is not None and self._defence.reads_in_context

    @property
    def gains_by_bfloat16(self) -> bool:
        large = sum(weight.numel() for weight in self.model.parameters()) > _SMALLEST_ROUGH
        return large and can_lower_precision(*placement(self.model))

    @property
    def config(self) -> Any:
        return getattr(network_of(self.model), "config", None)

    @property
    def names(self) -> list[str]:
        """The model's own name for each class."""
        named = getattr(self.config, "id2label", None) or {}
        return [str(named[index]) for index in sorted(named)] if len(named) > 1 else ["0", "1"]

    @property
    def longest(self) -> int:
        """Texts are cut at this many tokens."""
        stated: int = self.plain_tokenizer.model_max_length
        inner = getattr(self.config, "text_config", None) or self.config
        room = getattr(inner, "max_position_embeddings", 0)
        room = room if room > 2 else 514
        return stated if stated <= room else room - 2  # RoBERTa's positions start at 2

    def tokenized(self, texts: Sequence[Text], **options: Any) -> Any:
        columns = map(list, zip(*texts, strict=True))
        return self.tokenizer(*columns, truncation=True, max_length=self.longest, **options)

    def encode(self, texts: Sequence[Text]) -> list[Tokens]:
        if isinstance(self.tokenizer, Prompt):
            return [{"input_ids": self.tokenizer.filled(text, self.longest)[0]} for text in texts]
        rows: list[Tokens] = []
        for start in range(0, len(texts), 256):
            encoded = self.tokenized(texts[start : start + 256], return_attention_mask=False)
            rows += [
                dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)
            ]
        # A decoder's tokenizer turns an empty text into no token at all.
        blank = {"input_ids": [self.tokenizer.eos_token_id or 0]}
        return [
            row if row["input_ids"] else {key: blank.get(key, [0]) for key in row} for row in rows
        ]

    def spans(self, text: Text) -> list[tuple[int, int]] | None:
        """Locate each token in the last part of `text`, or at (0, 0). Only a fast tokenizer can."""
        if self.opaque or not self.plain_tokenizer.is_fast:
            return None
        if isinstance(self.tokenizer, Prompt):
            return self.tokenizer.filled(text, self.longest)[1]
        encoded = self.tokenized([text], return_offsets_mapping=True)
        places = zip(encoded["offset_mapping"][0], encoded.sequence_ids(0), strict=True)
        return [span if part == len(text) - 1 else (0, 0) for span, part in places]

    def seen(self, ids: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """Return the ids that reach the model after any defence, and their positions in `ids`."""
        if self._defence is None:
            return ids, range(len(ids))
        return self._defence.respelled(ids)

    def readings(self, passages: Sequence[str], defended: bool = True) -> list[tuple[int, ...]]:
        """Return the ids that reach the model for each of these parts of a text."""
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        rows = self.plain_tokenizer(passages, add_special_tokens=False, **options)["input_ids"]
        if self._defence is None or not defended:
            return [tuple(ids) for ids in rows]
        return [tuple(self._defence.speller(ids)[0]) for ids in rows]

    def votes(self, readings: Sequence[Sequence[int]]) -> Tensor | None:
        """Return what a defence adds to the scores for each of `readings`, past any gradient."""
        tally = None if self._defence is None else self._defence.tally(readings)
        return None if tally is None else tally.cpu()

    @property
    def pads_left(self) -> bool:
        """The tokenizer's side. Without one, that of a model that reads its last position."""
        last = getattr(self.config, "summary_type", None) == "last"
        return getattr(self.plain_tokenizer, "padding_side", "left" if last else "") == "left"

    def collate(self, rows: Sequence[Tokens]) -> dict[str, Tensor]:
        """Make a batch, padded to its own longest text on the tokenizer's side."""
        rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
        pad = getattr(self.config, "pad_token_id", None) or 0
        return padded_batch(rows, pad, self.pads_left, placement(self.model)[0])

    def batches(self, rows: Sequence[Tokens], padded: bool = True) -> Iterator[list[int]]:
        """Yield positions in `rows`, grouped by like length or, without `padded`, by equal."""
        lengths = [len(row["input_ids"]) for row in rows]
        room = 1024 if placement(self.model)[0].type == "cpu" else 8192
        if getattr(self.config, "pad_token_id", 0) is None:  # it can't find its last token
            room = 1
        # Padding on the left moves the tokens of a model that counts positions from the start.
        padded = padded and not self.pads_left
        # A batch of mended texts alone, or of unchanged ones, takes one pass and not two.
        mended = [self.reads_in_context and self._is_mended(row["input_ids"]) for row in rows]
        order = sorted(range(len(rows)), key=lambda row: (mended[row], lengths[row]))
        for _, group in groupby(order, lambda row: (mended[row], padded or lengths[row])):
            batch: list[int] = []
            for row in group:
                if batch and (
                    (len(batch) + 1) * lengths[row] > room or len(batch) == self.batch_size
                ):
                    yield batch
                    batch = []
                batch.append(row)
            yield batch

    def _is_mended(self, ids: Sequence[int]) -> bool:
        return list(self.seen(ids)[0]) != list(ids)

    def forward(self, rows: Sequence[Tokens]) -> Tensor:
        """Differentiable class scores of one batch."""
        batch = self.collate(rows)
        return self.scores_in(batch, run_on_tokens(self.model, batch))

    def scores_in(self, batch: dict[str, Tensor], output: Any) -> Tensor:
        """Return the scores in the model's `output` for a collated `batch`."""
        if self.embeds:
            return sentence_vectors(output, batch["attention_mask"])
        if self.generates:  # whose rows are windows of one length
            pairs = zip(score_tensor(output), batch["input_ids"], strict=True)
            losses = [functional.cross_entropy(own[:-1].float(), ids[1:]) for own, ids in pairs]
            return -torch.stack(losses)[:, None]
        return class_scores(output)

    @torch.no_grad()
    def scores(self, rows: Sequence[Tokens]) -> Tensor:
        """Class scores on the CPU, in the order of `rows`."""
        groups = list(self.batches(rows))
        scores = torch.cat([self.forward([rows[row] for row in group]).cpu() for group in groups])
        return scores[torch.tensor([row for group in groups for row in group]).argsort()]

    @contextmanager
    def shifted(self, shift: Tensor) -> Iterator[None]:
        """Add `shift`, of shape (batch, tokens, features), to the token embeddings of one pass.

        Of an encoder and a decoder that share their embeddings, it is the encoder's.
        """
        waiting, weight = [shift], self.embeddings.weight
        tokens_first = getattr(self.config, "model_type", "") == "xlnet"

        def add(_module: nn.Module, _args: Any, embedded: Tensor) -> Tensor:
            if not waiting:
                return embedded
            offset = waiting.pop().transpose(0, 1) if tokens_first else waiting.pop()
            # Some models pad further, to a multiple of their attention window.
            return embedded + nn.functional.pad(
                offset, (0, 0, 0, embedded.shape[1] - offset.shape[1])
            )

        with ExitStack() as stack:
            for module in self.model.modules():
                shared = isinstance(module, nn.Embedding) and module.weight is weight
                if shared or module is self.embeddings:
                    stack.enter_context(module.register_forward_hook(add))
            yield

    @property
    def embeddings(self) -> Any:
        return network_of(self.model).get_input_embeddings()

    def no_shift(self, rows: Sequence[Tokens]) -> Tensor:
        weight: Tensor = self.embeddings.weight
        longest = max(len(self.seen(row["input_ids"])[0]) for row in rows)
        return weight.new_zeros(len(rows), longest, weight.shape[1])


def padded_batch(
    rows: Sequence[Tokens], pad: int, left: bool, device: torch.device
) -> dict[str, Tensor]:
    """Turn `rows` into tensors. The ids are padded with `pad`, and all else with 0."""
    length = max(len(row["input_ids"]) for row in rows)

    def filled(key: str, values: Sequence[int]) -> list[int]:
        fill = [pad if key == "input_ids" else 0] * (length - len(values))
        return [*fill, *values] if left else [*values, *fill]

    return {
        key: torch.tensor([filled(key, row[key]) for row in rows], device=device) for key in rows[0]
    }


def probe_ids(model: nn.Module, length: int) -> Tensor:
    """Make up a batch of one text. BART and T5 classify at an end token, so theirs has one."""
    ids = 4 + torch.arange(length, device=placement(model)[0])[None] % 3
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        ids[0, -1] = getattr(config, "eos_token_id", None) or 0
    return ids


@dataclass
class TextTarget:
    """The model under attack: batched, padded per batch, and cached by the tokens that it sees."""

    reader: Reader
    slack: float | None = None
    """If set, passes run in bfloat16, and again in full where the top two scores are this close."""
    forward: int = 0
    backward: int = 0
    criterion: Criterion = field(default_factory=Classes)
    reached: set[Text] = field(default_factory=set)
    """Where an attack notes the texts that it had edits for, even if it proposes them unchanged."""
    repeats: int = 0
    """Queries of an opaque model whose scores were exactly those of another text."""
    _answers: set[tuple[float, ...]] = field(default_factory=set)
    _cache: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    @classmethod
    def rough(cls, reader: Reader) -> "TextTarget":
        """In bfloat16 wherever that is faster, for training, where no verdict rests on a score."""
        return cls(reader, slack=0 if reader.gains_by_bfloat16 else None)

    def scores(self, texts: Sequence[Text]) -> Tensor:
        if len(self._cache) > _MOST_CACHED:
            self._cache.clear()
            self._answers.clear()
        rows = self.reader.encode(texts)
        keys = [tuple(self.reader.seen(row["input_ids"])[0]) for row in rows]
        if new := {k: row for k, row in zip(keys, rows, strict=True) if k not in self._cache}:
            self._cache.update(zip(new, self._computed(list(new.values())), strict=True))
        return torch.stack([self._cache[key] for key in keys])

    def margins(self, texts: Sequence[Text], labels: Tensor) -> Tensor:
        """Positive where the model is wrong."""
        return self.criterion.margin(self.scores(texts), labels)

    def gradients(self, texts: Sequence[Text], labels: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each text's position, and its margin's gradient as (tokens, embedding features).

        Where a defence replaced a word, its first token gets the gradient of what replaced it.
        """
        if self.reader.opaque:
            raise InputError("this attack needs gradients, and a function gives only scores")
        rows = self.reader.encode(texts)
        for group in self.reader.batches(rows):
            batch = [rows[row] for row in group]
            shift = self.reader.no_shift(batch).requires_grad_()
            with torch.enable_grad(), self.reader.shifted(shift), self.precision():
                scores, truth = self.reader.forward(batch), labels[group].to(shift.device)
                loss = self.criterion.margin(scores, truth).sum()
                slopes = torch.autograd.grad(loss, shift)[0] if loss.requires_grad else 0 * shift
            self.forward, self.backward = self.forward + len(group), self.backward + len(group)
            for row, slope in zip(group, slopes.detach().float().nan_to_num().cpu(), strict=True):
                ids = rows[row]["input_ids"]
                places = torch.tensor(self.reader.seen(ids)[1])
                unpadded = slope[-len(places) :] if self.reader.pads_left else slope[: len(places)]
                yield row, slope.new_zeros(len(ids), slope.shape[1]).index_add(0, places, unpadded)

    def precision(self) -> torch.autocast:
        return in_bfloat16(placement(self.reader.model)[0], enabled=self.slack is not None)

    def _computed(self, rows: Sequence[Tokens]) -> Tensor:
        with self.precision():
            scores = self.reader.scores(rows)
        self.forward += len(rows)
        if self.reader.opaque:
            known = len(self._answers)
            self._answers.update(map(tuple, scores.tolist()))
            self.repeats += len(rows) - (len(self._answers) - known)
        if self.slack is not None:
            close = (scores.topk(2, dim=1).values.diff().abs() < self.slack).nonzero()[:, 0]
            if len(close):
                scores[close] = self.reader.scores([rows[row] for row in close.tolist()])
                self.forward += len(close)
        return scores
