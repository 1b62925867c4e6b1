"""The judge of texts: it checks each proposal's limit, and runs the real model on it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from selfhealing.api.errors import AttackError, InputError
from selfhealing.api.reader import Reader, Text, TextTarget
from selfhealing.api.scores import has_bfloat16, margin, placement
from selfhealing.api.text import Rewriter, within_share
from selfhealing.harness.evaluation.judge import guarded
from selfhealing.harness.registry import describe

_PROBED, _SLACK, _SMALLEST_ROUGH = 16, 8, 10**6


def outcome(reader: Reader, texts: Sequence[Text], labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Per text: whether the model is right, its margin, and its answer."""
    scores = reader.scores(reader.encode(texts))
    valid = ~scores.isnan().any(1)  # NaN is never a right answer
    right = (scores.argmax(1) == labels) & valid
    return right, margin(scores, labels).where(valid, torch.inf), scores.argmax(1)


class TextJudge:
    """The worst text so far for each sample of one shard."""

    def __init__(self, reader: Reader, texts: Sequence[Text], labels: Tensor) -> None:
        self.reader, self.texts, self.labels = reader, texts, labels
        self.worst, self.sources = list(texts), [""] * len(texts)
        self.clean, self.margins, self.predictions = outcome(reader, texts, labels)
        if self.margins.isposinf().any():
            raise InputError("the model's scores hold NaN on clean inputs")
        self.right, self.answers = self.clean.clone(), self.predictions.clone()
        few = reader.encode(texts[:_PROBED])
        scores = reader.scores(few)
        self.random = not torch.allclose(scores, reader.scores(few), rtol=1e-4, atol=1e-5)
        self.target = TextTarget(reader)
        device, dtype = placement(reader.model)
        large = sum(weight.numel() for weight in reader.model.parameters()) > _SMALLEST_ROUGH
        if large and dtype == torch.float32 and has_bfloat16(device) and not self.random:
            with TextTarget(reader, slack=0).precision():
                error = float((reader.scores(few) - scores).abs().max())
            spread = float((scores.amax(1) - scores.amin(1)).mean())
            if _SLACK * error < spread / 3:
                self.target.slack = max(_SLACK * error, spread / 25)

    def attack(self, attack: Rewriter) -> None:
        """Run `attack` on the texts that are still unbroken."""
        rows, name = self.right.nonzero()[:, 0], describe("attack", attack)["name"]
        texts = [self.texts[row] for row in rows.tolist()]
        if not texts:
            return
        found = guarded(name, lambda: attack.rewrite(self.target, list(texts), self.labels[rows]))
        if not isinstance(found, list) or list(map(_form, found)) != list(map(_form, texts)):
            raise AttackError(f"the attack {name} must return one tuple of strings for each text")
        if not all(within_share(a, b, attack.words) for a, b in zip(texts, found, strict=True)):
            raise AttackError(
                f"the attack {name} changed over {attack.words:.0%} of a text's words"
            )
        self.submit(name, rows, found)

    def submit(self, source: str, rows: Tensor, proposals: Sequence[Text]) -> Tensor:
        """Keep the proposals that are worse for the model. Returns which it gets right."""
        right, margins, answers = outcome(self.reader, proposals, self.labels[rows])
        for at, row in enumerate(rows.tolist()):
            if self.right[row] and (not right[at] or margins[at] > self.margins[row]):
                self.worst[row], self.sources[row] = proposals[at], source
                self.right[row], self.margins[row] = right[at], margins[at]
                self.answers[row] = answers[at]
        return right


def _form(text: object) -> list[bool] | None:
    return [isinstance(part, str) for part in text] if isinstance(text, tuple) else None
