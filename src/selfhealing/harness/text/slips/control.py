"""Control on the words of texts that look damaged. Any other text gets the model's own answer."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.language.sentences import sentence_transformer_in
from selfhealing.api.errors import InputError
from selfhealing.api.reader import Tokens
from selfhealing.api.scores import placement
from selfhealing.harness.healing.hooks import in_eval_mode_for_a_pass
from selfhealing.harness.inputs.texts import reader_of
from selfhealing.harness.text.reading import with_raw_labels
from selfhealing.harness.text.slips.corrector import Corrector
from selfhealing.harness.text.slips.outputs import Alignment, merged
from selfhealing.harness.text.word_control import Respelling, real_tokens

_CORRECTOR, _CALIBRATION, _LONGEST = "corrector", "calibration", "longest"
_FEWEST_TO_DETECT = 20
"""The smallest p-value is one over one more than the number of texts that calibrate it."""


class SlipControl(Respelling):
    """Runs the model on the caller's own batch, and again on those texts that it has mended.

    Only the very same batch gives the very same bits, which is why clean texts aren't run apart.
    """

    reads_in_context = True
    uses_law = False
    speller: Corrector

    def __init__(self, speller: Corrector, calibration: Tensor, longest: int) -> None:
        """`calibration` has each held-out text's log odds of being unlike the clean ones.

        Those texts were cut at `longest` tokens, as any that are ranked among them must be.
        """
        super().__init__(speller)
        self._longest = longest
        # It is no buffer, since casting the model to half precision must not round it.
        self.calibration = calibration.float().cpu().sort().values

    @classmethod
    def restored(cls, stored: Mapping[str, Tensor]) -> "SlipControl":
        corrector = Corrector.unpacked(stored[_CORRECTOR])
        return cls(corrector, stored[_CALIBRATION], int(stored[_LONGEST]))

    def stored(self) -> dict[str, Tensor]:
        return {
            _CORRECTOR: self.speller.packed(),
            _CALIBRATION: self.calibration,
            _LONGEST: torch.tensor(self._longest),
        }

    def description(self) -> list[str]:
        if not isfinite(self.speller.edge):
            return ["words: none is mended, so every text gets the model's own answer"]
        known = len(self.speller.decoder.model.words)
        return [
            f"words: {known:,}, by which slips are mended in a text whose log odds of damage are "
            f"over {self.speller.edge:.1f}; any other gets the model's own answer"
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # which rows are run depends on the texts
            return torch.compiler.disable(self._mended_pass)(*args, **kwargs)
        return self._mended_pass(*args, **kwargs)

    def _mended_pass(self, *args: Any, **kwargs: Any) -> Any:
        model, inputs = self.healed.model, self._named(args, kwargs)
        texts = real_tokens(inputs)
        changed = list(map(self.speller.changes, texts))
        with in_eval_mode_for_a_pass(model):
            if not any(changed):
                return model(*args, **kwargs)
            plain = None if all(changed) else self._run(inputs, kwargs)
            # A loss is one number for the whole batch, so it takes a pass with every text.
            passed = changed if inputs.get("labels") is None else [True] * len(texts)
            rows = torch.tensor(passed, device=inputs["input_ids"].device).nonzero()[:, 0]
            given = {name: _rows_of(value, rows, len(texts)) for name, value in inputs.items()}
            mended, origins = self.mended_batch(given)
            output = self._run(mended, kwargs)
        mask = given.get("attention_mask")
        mask = torch.ones_like(given["input_ids"]) if mask is None else mask
        if sentence_transformer_in(model) is not None:  # it returns its inputs as well
            output = {**output, **given}
        return merged(plain, output, rows, Alignment.of(mask, mended["attention_mask"], origins))

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self.named_inputs(args, kwargs)
        if sentence_transformer_in(self.healed.model) is None:
            return inputs
        return {"attention_mask": torch.ones_like(inputs["input"]["input_ids"]), **inputs["input"]}

    def _run(self, inputs: Mapping[str, Any], kwargs: Mapping[str, Any]) -> Any:
        """Call the model on `inputs`, with any further options that the caller gave."""
        model = self.healed.model
        if sentence_transformer_in(model) is None:
            return model(**inputs)
        return model(dict(inputs), **{key: kwargs[key] for key in kwargs.keys() - {"input"}})

    def p_values(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return each text's conformal p-value: its rank among the held-out clean texts.

        It takes what the model takes, or texts in any form that `heal` takes. No model is run.
        """
        if (count := len(self.calibration)) < _FEWEST_TO_DETECT:
            raise InputError(
                f"detect can't go below 0.05 with the {count} texts that were held out: heal "
                f"again on at least {2 * _FEWEST_TO_DETECT} distinct texts"
            )
        if kwargs or len(args) != 1 or isinstance(args[0], Tensor):
            texts: Sequence[Sequence[int]] = real_tokens(self._named(args, kwargs))
        else:
            texts = [row["input_ids"] for row in self._tokens(args[0])]
        odds = self.calibration.new_tensor([self.speller.odds(text).unlike for text in texts])
        as_odd = count - torch.searchsorted(self.calibration, odds)
        return ((1 + as_odd) / (1 + count)).to(placement(self.healed.model)[0])

    def _tokens(self, data: Any) -> Sequence[Tokens]:
        if isinstance(data, list) and all(isinstance(pair, tuple) for pair in data):
            data = data, None  # or else two pairs would be read as texts and their labels
        items = with_raw_labels(data)[0]
        if isinstance(items[0], Mapping):
            return items
        return reader_of(self.healed.model, self._tokenizer).encode(items)

    @cached_property
    def _tokenizer(self) -> Any:
        return self.speller.pieces.tokenizer(self._longest)


def _rows_of(value: Any, rows: Tensor, count: int) -> Any:
    """Return these rows of an argument that has one for each of `count` texts."""
    return value[rows] if isinstance(value, Tensor) and value.shape[:1] == (count,) else value
