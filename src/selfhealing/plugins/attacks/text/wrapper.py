"""Our model and our limit on changed words, in TextAttack's terms.

Importing TextAttack downloads NLTK data, so this module loads only when one of its attacks runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from textattack.constraints import Constraint
from textattack.models.wrappers import ModelWrapper
from torch import Tensor

from selfhealing.api.reader import Text, TextTarget
from selfhealing.api.words import within_share


def as_text(text: str | Sequence[str]) -> Text:
    return (text,) if isinstance(text, str) else tuple(text)


class Wrapper(ModelWrapper):  # type: ignore[misc]
    """Our model for TextAttack. Unlike the stock wrapper, it pads to each batch's longest text."""

    def __init__(self, target: TextTarget) -> None:
        self.target, self.max_length = target, target.reader.longest
        self.model, self.tokenizer = target.reader.model, target.reader.plain_tokenizer
        self.aim: int | None = None
        """With a target class, there are two classes: the best of the others, and that one."""

    def __call__(self, texts: Sequence[str | Sequence[str]]) -> Tensor:
        # In double precision, a confident model's probabilities still tell candidates apart.
        scores = self.target.scores([as_text(text) for text in texts]).double()
        if self.aim is not None:
            others = scores.index_fill(1, torch.tensor(self.aim), -torch.inf).amax(1)
            scores = torch.stack([others, scores[:, self.aim]], 1)
        return scores.softmax(1)

    def get_grad(self, text: str | Sequence[str]) -> dict[str, Any]:
        texts = [as_text(text)]
        label = int(self.target.scores(texts).argmax()) if self.aim is None else self.aim
        ((_, gradient),) = self.target.gradients(texts, torch.tensor([label]))
        ids = torch.tensor([self.target.reader.encode(texts)[0]["input_ids"]])
        return {"ids": ids, "gradient": gradient.numpy()}

    def _tokenize(self, texts: Sequence[str | Sequence[str]]) -> list[list[str]]:
        rows = self.target.reader.encode([as_text(text) for text in texts])
        return [self.tokenizer.convert_ids_to_tokens(list(row["input_ids"])) for row in rows]


class WithinShare(Constraint):  # type: ignore[misc]
    def __init__(self, share: float) -> None:
        super().__init__(compare_against_original=True)
        self.share = share

    def _check_constraint(self, changed: Any, original: Any) -> bool:
        before, after = (as_text(text.tokenizer_input) for text in (original, changed))
        return within_share(before, after, self.share)


class Witness(Constraint):  # type: ignore[misc]
    """As the last constraint, it notes each text for which some edit passed all the others."""

    def __init__(self, target: TextTarget) -> None:
        super().__init__(compare_against_original=True)
        self.target = target

    def _check_constraint(self, changed: Any, original: Any) -> bool:
        self.target.reached.add(as_text(original.tokenizer_input))
        return True
