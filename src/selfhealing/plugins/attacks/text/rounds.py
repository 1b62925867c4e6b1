"""Running one search per text in step, so that each round's candidates share their batches."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.reader import Text, TextTarget
from selfhealing.plugins.attacks.text.candidates import Outlook, word_gradients

Search = Generator[list[Text], list[float], Text]
"""Yields candidates, and is sent their margins. Returns the worst text for the model."""


def in_rounds(
    target: TextTarget,
    texts: Sequence[Text],
    labels: Tensor,
    search: Callable[[Outlook], Search],
) -> list[Text]:
    """Run `search` on every text, and return the worst version of each.

    Each search starts from its text's words, with their gradients if the model has any.
    """
    reader = target.reader
    gradients = enumerate([None] * len(texts)) if reader.opaque else target.gradients(texts, labels)

    def margin(row: int, scores: Tensor) -> Tensor:
        return target.criterion.margin(scores, labels[row].expand(len(scores), *labels.shape[1:]))

    searches = {}
    for row, gradient in gradients:
        words = word_gradients(reader, texts[row], gradient)
        searches[row] = search(Outlook(texts[row], words, partial(margin, row)))
    worst = list(texts)
    answers: dict[int, Any] = dict.fromkeys(searches)
    while answers:
        asked = {}
        for row, margins in answers.items():
            try:
                asked[row] = searches[row].send(margins)
            except StopIteration as finished:
                worst[row] = finished.value
        answers = _answered(target, asked, labels)
    return worst


def _answered(
    target: TextTarget, asked: dict[int, list[Text]], labels: Tensor
) -> dict[int, list[float]]:
    """Return the margins of each search's candidates, from one call to the model."""
    if not asked:
        return {}
    rows = [row for row, texts in asked.items() for _ in texts]
    margins = target.margins([text for texts in asked.values() for text in texts], labels[rows])
    parts = margins.nan_to_num(torch.inf).split([len(texts) for texts in asked.values()])
    return {row: part.tolist() for row, part in zip(asked, parts, strict=True)}
