"""A healed language model: with control on its words too, and known to transformers' pipelines."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from inspect import signature
from itertools import accumulate, chain, compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.errors import InputError
from selfhealing.api.reader import Reader, padded_batch
from selfhealing.api.scores import main_tensor
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.loop import with_main_tensor
from selfhealing.harness.healing.text_speller import Speller

_SPELLER, _VOTES = "speller", "votes"
_PER_TOKEN = ("attention_mask", "token_type_ids")


class Respelled(Healed):
    """Projects each text's words on a lexicon, steers the states, and adds the words' votes.

    It takes the tokenizer's ordinary output. Outputs per token are those of the mended text.
    """

    votes: Tensor | None

    def __init__(self, healed: Healed, speller: Speller, votes: Tensor | None = None) -> None:
        super().__init__(healed.model, healed.sites, healed.law, healed.recipe)
        self.speller = speller
        self.register_buffer("votes", votes)

    def tally(self, rows: Sequence[Sequence[int]]) -> Tensor | None:
        """The votes of each row of mended ids, as (rows, classes), if words vote at all."""
        if self.votes is None:
            return None
        lexicon, pieces = self.speller.lexicon, self.speller.pieces
        words = [[0, *lexicon.numbered(pieces.words(ids))] for ids in rows]
        flat = torch.tensor([*chain.from_iterable(words)], device=self.votes.device)
        starts = flat.new_tensor([0, *accumulate(map(len, words[:-1]))])
        return functional.embedding_bag(flat, self.votes, starts, mode="sum")

    def respelled(self, ids: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """The ids that the model gets for `ids`, and each one's position in those."""
        new, places = self.speller(ids)
        if not new:  # a decoder's text has no special token to be left with
            return ids, range(len(ids))
        room = getattr(getattr(self.model, "config", None), "max_position_embeddings", 0)
        if room > 2 and len(new) > (most := max(len(ids), room - 2)):
            # The end token, or the end of a prompt, must stay: the middle gives way.
            head, tail = most - most // 2, len(new) - most // 2
            return new[:head] + new[tail:], places[:head] + places[tail:]
        return new, places

    def controlled(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(signature(self.model.forward).parameters, args, strict=False))
        mend, vote = self._mended, self._voted
        if torch.compiler.is_dynamo_compiling():
            mend, vote = torch.compiler.disable(mend), torch.compiler.disable(vote)
        inputs = mend({**named, **kwargs})
        return vote(inputs, super().controlled(**inputs))

    def _voted(self, inputs: Mapping[str, Any], output: Any) -> Any:
        rows = zip(inputs["input_ids"].tolist(), inputs["attention_mask"].tolist(), strict=True)
        if (tally := self.tally([list(compress(*row)) for row in rows])) is None:
            return output
        scores = main_tensor(output)
        assert scores is not None
        tally = tally.diff() if scores.shape[-1] == 1 else tally
        return with_main_tensor(output, scores + tally.to(scores.device))

    def describe(self) -> list[str]:
        lexicon = self.speller.lexicon
        does = ["mend slips"] * lexicon.mend + ["vote"] * (self.votes is not None)
        words = f"words: {len(lexicon.weights):,}, which {' and '.join(does) or 'do nothing'}"
        return [words, *super().describe()]

    def altered(
        self, inputs: Tensor | Mapping[str, Tensor], alter: Callable[[int, Tensor, Tensor], Tensor]
    ) -> Any:
        named = {"input_ids": inputs} if isinstance(inputs, Tensor) else inputs
        return super().altered(self._mended(named), alter)

    def states(
        self, inputs: Tensor | Mapping[str, Tensor], controlled: bool = True
    ) -> list[Tensor]:
        whole = self if controlled else Healed(self.model, self.sites, self.law, self.recipe)
        named = {"input_ids": inputs} if isinstance(inputs, Tensor) else inputs
        return Healed.states(whole, named, controlled)

    def _mended(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        ids = inputs.get("input_ids")
        if ids is None or inputs.get("position_ids") is not None:
            raise InputError("this model mends words, so give it input_ids, and no position_ids")
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        given |= {key: inputs[key] for key in _PER_TOKEN if inputs.get(key) is not None}
        columns = {key: each.tolist() for key, each in given.items()}
        reader, rows = Reader(self.model, None), []
        for row, mask in enumerate(columns["attention_mask"]):
            real = [at for at, on in enumerate(mask) if on] or [0]
            new, places = self.respelled([columns["input_ids"][row][at] for at in real])
            own = {key: [each[row][real[at]] for at in places] for key, each in columns.items()}
            rows.append({**own, "input_ids": new})
        # Texts of equal length may differ now, and only a model that reads its last position
        # needs their padding on the left.
        pad = getattr(reader.config, "pad_token_id", None) or 0
        return {**inputs, **padded_batch(rows, pad, reader.pads_left, ids.device)}


def served(healed: Healed, tensors: Mapping[str, Tensor]) -> Healed:
    """`healed` with the speller in `tensors`, if it has one."""
    if healed.sites[0].tokens and "transformers" in sys.modules:
        _register()
    if _SPELLER not in tensors:
        return healed
    return Respelled(healed, Speller.unpacked(tensors[_SPELLER]), tensors.get(_VOTES))


def speller_tensors(healed: Healed) -> dict[str, Tensor]:
    if not isinstance(healed, Respelled):
        return {}
    votes = {} if healed.votes is None else {_VOTES: healed.votes}
    return {_SPELLER: healed.speller.packed(), **votes}


@cache
def _register() -> None:
    """A pipeline warns of any class that isn't registered as a sequence classifier."""
    from transformers import AutoModelForSequenceClassification, PretrainedConfig

    for each in (Healed, Respelled):
        config = type(f"{each.__name__}Config", (PretrainedConfig,), {"__module__": __name__})
        AutoModelForSequenceClassification.register(config, each)
