"""A healed model's time for a forward pass over the plain model's, measured side by side."""

from dataclasses import replace

import torch

from selfhealing.harness.core.stats import time_ratio


@torch.no_grad()
def overhead(healed, inputs):
    batch = inputs[:128]
    return time_ratio(lambda: healed(batch), lambda: healed.model(batch), seconds=1.5)


def text_overhead(reader, healed, texts):
    rows = reader.encode(texts[:16])
    ours, plain = (replace(reader, model=each) for each in (healed, healed.model))
    return time_ratio(lambda: ours.scores(rows), lambda: plain.scores(rows), seconds=8)
