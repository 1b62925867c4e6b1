"""Trying a fitted controller on held-out texts with random slips, to see whether it helps."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from random import Random
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.api.reader import Reader
from selfhealing.harness.text.slips.threat import Slips

TRIAL_TEXTS, _BATCH = 256, 32
_FALSE_HELP = 0.05
"""The chance that Wilcoxon's test takes a useless controller for a helpful one."""


def share_won_back(
    fitting: Fitting, healed: ClosedLoop, held: HeldOut, items: Sequence[Any]
) -> float | None:
    """Return the share of the slips' distance that `healed` takes back, if that is significant.

    `items` are the held-out texts. When time runs out, the trial stops after two batches.
    """
    reader, draw = fitting.reader(), Random(fitting.seed)
    plain_parts, healed_parts = list[Tensor](), list[Tensor]()
    count, seconds_per_batch = min(len(held), TRIAL_TEXTS), 0.0
    for start in range(0, count, _BATCH):
        if (seconds := fitting.seconds_left()) < seconds_per_batch and start > _BATCH:
            break
        rows = slice(start, min(count, start + _BATCH))
        slipped = [_slipped(item, reader, draw) for item in items[rows]]
        for model, parts in ((fitting.model, plain_parts), (healed, healed_parts)):
            parts.append(held.task.distance(held.scores(model, [slipped]), held.plain_scores[rows]))
        seconds_per_batch = seconds - fitting.seconds_left()
    plain, mended = torch.cat(plain_parts), torch.cat(healed_parts)
    # The test goes by ranks, since a few texts whose answer flips make up most of the sum.
    gains = (plain - mended)[plain != mended].numpy()
    if not len(gains) or stats.wilcoxon(gains, alternative="greater").pvalue > _FALSE_HELP:
        return None
    return 1 - float(mended.sum() / plain.sum())


def _slipped(item: Any, reader: Reader, draw: Random) -> Any:
    """Return a text with slips, in its own form: as strings or as tokens."""
    if not isinstance(item, Mapping):
        return Slips().slipped_text(item, draw)
    tokenizer, given = reader.plain_tokenizer, item["input_ids"]
    special, spare = set(tokenizer.all_special_ids), max(0, reader.longest - len(given))
    row: dict[str, list[int]] = {key: [] for key in item}
    for is_special, group in groupby(range(len(given)), lambda at: given[at] in special):
        positions = list(group)
        ids = [given[at] for at in positions]
        if not is_special:
            text = Slips().slipped(tokenizer.decode(ids), draw)
            ids = tokenizer(text, add_special_tokens=False)["input_ids"][: len(ids) + spare]
            spare -= len(ids) - len(positions)
        for key, values in row.items():
            values += ids if key == "input_ids" else [item[key][positions[0]]] * len(ids)
    return row
