"""Control on a text's words before the model reads them, and their votes on its scores."""

from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from itertools import accumulate, chain, compress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.closed_loop import OuterControl
from selfhealing.api.errors import InputError
from selfhealing.api.reader import Reader, padded_batch
from selfhealing.api.scores import main_tensor
from selfhealing.harness.healing.rollout import with_main_tensor
from selfhealing.harness.text.speller import Speller

_SPELLER, _VOTES = "speller", "votes"
_PER_TOKEN = ("attention_mask", "token_type_ids", "global_attention_mask")


class Respelling(OuterControl):
    """Control on the words of the tokenizer's ordinary output, before the model reads them."""

    why_no_graph = "this controller mends words, which no graph can do: use save and load"
    reads_in_context: ClassVar[bool] = False

    def __init__(self, speller: Callable[[Sequence[int]], tuple[Sequence[int], Sequence[int]]]):
        super().__init__()
        self.speller = speller

    def tally(self, rows: Sequence[Sequence[int]]) -> Tensor | None:
        """Return the votes of each row of mended ids, as (rows, classes), if words vote at all."""
        return None

    def respelled(self, ids: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """Return the ids that the model gets for `ids`, and the position that each comes from."""
        new, places = self.speller(ids)
        if not new:  # a decoder's text has no special token to be left with
            return ids, range(len(ids))
        room = getattr(Reader(self.healed.model, None).config, "max_position_embeddings", 0)
        most = max(len(ids), room - 2)
        if room > 2 and len(new) > most:
            # The end token, or the end of a prompt, must stay: the middle gives way.
            head, tail = most - most // 2, len(new) - most // 2
            return [*new[:head], *new[tail:]], [*places[:head], *places[tail:]]
        return new, places

    def named_inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call of the model by their names."""
        names = signature(self.healed.model.forward).parameters
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def model_inputs(self, inputs: Any) -> dict[str, Any]:
        return self.mended_batch({"input_ids": inputs} if isinstance(inputs, Tensor) else inputs)[0]

    def mended_batch(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], list[list[int]]]:
        """Return `inputs` with mended texts, and the position that each real token comes from."""
        texts, ids = real_tokens(inputs), inputs["input_ids"]
        per_token = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        per_token |= {key: inputs[key] for key in _PER_TOKEN if inputs.get(key) is not None}
        columns = {key: tensor.tolist() for key, tensor in per_token.items()}
        reader, rows, origins = Reader(self.healed.model, None), [], []
        for row, mask in enumerate(columns["attention_mask"]):
            real = [position for position, attended in enumerate(mask) if attended] or [0]
            new_ids, places = self.respelled(texts[row] or columns["input_ids"][row][:1])
            sources = [real[place] for place in places]
            fields = {key: [column[row][at] for at in sources] for key, column in columns.items()}
            rows.append({**fields, "input_ids": new_ids})
            origins.append(sources)
        # Texts of equal length may differ now, and only a model that reads its last position
        # needs their padding on the left.
        pad = getattr(reader.config, "pad_token_id", None) or 0
        return {**inputs, **padded_batch(rows, pad, reader.pads_left, ids.device)}, origins


class WordControl(Respelling):
    """Projects each text's words on a lexicon before the pass, and adds the words' votes after it.

    Outputs per token are those of the mended text.
    """

    speller: Speller
    votes: Tensor | None

    def __init__(self, speller: Speller, votes: Tensor | None = None) -> None:
        super().__init__(speller)
        self.register_buffer("votes", votes)

    @classmethod
    def restored(cls, stored: Mapping[str, Tensor]) -> "WordControl | None":
        if _SPELLER not in stored:
            return None
        return cls(Speller.unpacked(stored[_SPELLER]), stored.get(_VOTES))

    def stored(self) -> dict[str, Tensor]:
        tensors = {_SPELLER: self.speller.packed()}
        if self.votes is not None:
            tensors[_VOTES] = self.votes
        return tensors

    def tally(self, rows: Sequence[Sequence[int]]) -> Tensor | None:
        """Return the votes of each row of mended ids, as (rows, classes), if words vote at all."""
        if self.votes is None:
            return None
        lexicon, pieces = self.speller.lexicon, self.speller.pieces
        words = [[0, *lexicon.numbered(pieces.words(ids))] for ids in rows]
        flat = torch.tensor([*chain.from_iterable(words)], device=self.votes.device)
        starts = flat.new_tensor([0, *accumulate(map(len, words[:-1]))])
        return functional.embedding_bag(flat, self.votes, starts, mode="sum")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        mend, vote = self.model_inputs, self._voted
        if torch.compiler.is_dynamo_compiling():
            mend, vote = torch.compiler.disable(mend), torch.compiler.disable(vote)
        inputs = mend(self.named_inputs(args, kwargs))
        return vote(inputs, self.healed.controlled(**inputs))

    def _voted(self, inputs: Mapping[str, Any], output: Any) -> Any:
        """Return `output` with the words' votes added to its scores."""
        tally = self.tally(real_tokens(inputs))
        if tally is None:
            return output
        scores = main_tensor(output)
        assert scores is not None
        if scores.shape[-1] == 1:  # a single score is class 1's lead
            tally = tally.diff()
        return with_main_tensor(output, scores + tally.to(scores.device))

    def description(self) -> list[str]:
        lexicon = self.speller.lexicon
        actions = []
        if lexicon.mend:
            actions.append("mend slips")
        if self.votes is not None:
            actions.append("vote")
        return [f"words: {len(lexicon.weights):,}, which {' and '.join(actions) or 'do nothing'}"]


def real_tokens(inputs: Mapping[str, Any]) -> list[list[int]]:
    """Return the ids of each text in the model's `inputs`, without the padding."""
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or inputs.get("position_ids") is not None:
        raise InputError("this model mends words, so give it input_ids, and no position_ids")
    if mask is None:
        return list(ids.tolist())
    return [list(compress(*row)) for row in zip(ids.tolist(), mask.tolist(), strict=True)]
