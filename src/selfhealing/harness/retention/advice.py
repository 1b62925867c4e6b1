"""What a run advises: fitted constants, how the ranking moves with them, and a model to load."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from selfhealing._internal.registry.lookup import describe
from selfhealing.api.retention import DynamicsFit, density_loss
from selfhealing.harness.core.stats import CONFIDENCE, Interval
from selfhealing.harness.core.storage import Record
from selfhealing.harness.retention.from_fit import group_fits
from selfhealing.harness.retention.metrics import Row
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.yardstick import NAME as YARDSTICK

RECOMMENDED = "models/recommended.safetensors"


def _spread(value: float, draws: Sequence[float]) -> Row:
    """`value` with the percentile interval of `draws`, widened to hold it."""
    low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return asdict(Interval(value, min(low, value), max(high, value), len(draws)))


def _losses(records: Sequence[Record], sizes: Tensor) -> Tensor:
    """(seeds, sets of constants) on the held-out users: a log's draws, or else the one given."""
    ends = [each.tensors.get("varied", each.tensors["held_out"][None]) for each in records]
    return density_loss(torch.stack(ends), sizes).mean(-1)


def _constants(fit: DynamicsFit) -> Row:
    """Give the constants with their intervals, and the range of accuracies that they rest on."""
    best, *drawn = (describe("dynamics", each) for each in (fit.dynamics, *fit.resamples))
    constants = {
        name: _spread(value, [each[name] for each in drawn])
        for name, value in best.items()
        if isinstance(value, float)
    }
    return {"form": best["name"], "constants": constants, "accuracies": list(fit.accuracies)}


def fit_summary(
    fit: DynamicsFit, policies: Mapping[str, Sequence[Record]], users: Population
) -> Row:
    """The constants with intervals, and the policies' ranks under constants drawn from them."""
    names = [name for name in policies if name != YARDSTICK]
    losses = torch.stack([_losses(policies[name], users.sizes).mean(0) for name in names]).numpy()
    ranks = stats.rankdata(losses, method="min", axis=0)
    return {
        **_constants(fit),
        "by_group": {
            group: _constants(own) for group, own in group_fits(fit, users.groups).items()
        },
        "start": dict(
            zip(users.groups, users.start.double().round(decimals=6).tolist(), strict=True)
        ),
        "dispersion": fit.dispersion,
        "ranking": [
            {
                "policy": name,
                "loss": _spread(float(loss.mean()), loss.tolist()),
                "first": float((rank == 1).mean()),
                "ranks": [int(rank.min()), int(rank.max())],
            }
            for name, loss, rank in zip(names, losses, ranks, strict=True)
        ],
    }


def best_seed(fits: Sequence[Record], sizes: Tensor) -> int:
    """Return which of a policy's fits has the lowest loss on the held-out users."""
    return int(_losses(fits, sizes).mean(1).argmin())
