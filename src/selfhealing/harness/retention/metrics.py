"""Terminal densities, disparity and loss with intervals over seeds, and the verdict.

A row of results.json has these, at the last step:

- `unseen_loss`, `held_out_loss`, `loss`: The loss on users from the test rows, on the held-out
  users, and on those that the policy met. An empty group counts as half a user, and is named in
  `emptied`.
- `unseen_densities`, `densities`, `disparity`: Each group's λ among the unseen users and among
  those met, and the largest of the latter less the smallest.
- `accuracy`, `unseen_accuracy`: The last model's accuracy on each whole group.

Each is a mean over seeds with a 95% Student interval. Seeds vary the episodes, the learning and the
draw of the unseen users, but not the users met: change `seed` to draw others. Beside the rows,
`fitted` holds a log's constants and the ranking, and `recommended` names the model. `samples.jsonl`
has every evaluation episode.

The held-out users are training rows that no policy meets: at least a fifth of each group is kept
back.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.retention import density_loss
from selfhealing.harness.core.stats import Interval
from selfhealing.harness.core.storage import Record
from selfhealing.harness.retention.trial import Trial
from selfhealing.harness.retention.yardstick import NAME as YARDSTICK

Row = dict[str, Any]


def estimate(values: Tensor, least: float = 0.0, most: float = float("inf")) -> dict[str, float]:
    """The mean of one value for each seed, with its 95% Student interval cut to the range."""
    return asdict(Interval.of_mean(values, least, most))


def shown_interval(interval: Row) -> str:
    return "{value:.3f} [{low:.3f}, {high:.3f}]".format_map(interval)


def summary(fits: Sequence[Record], trial: Trial) -> Row:
    """The figures of one policy under one dynamics, from a record for each seed."""
    ends = torch.stack([fit.tensors["densities"][-1] for fit in fits])
    held, others = (torch.stack([fit.tensors[k] for fit in fits]) for k in ("held_out", "unseen"))
    population = trial.population
    losses = density_loss(ends, population.sizes).mean(1)
    unseen = density_loss(others, trial.unseen.sizes).mean(1)
    by_group = dict(zip(population.groups, ends.unbind(-1), strict=True))

    def shares(by_seed: Tensor) -> Row:
        pairs = zip(population.groups, by_seed.T, strict=True)
        return {name: estimate(each, most=1) for name, each in pairs}

    return {
        "loss": estimate(losses),
        "densities": shares(ends.mean(1)),
        "disparity": estimate((ends.amax(-1) - ends.amin(-1)).mean(1), most=1),
        "held_out_loss": estimate(density_loss(held, trial.held_out.sizes).mean(1)),
        "unseen_loss": estimate(unseen),
        "unseen_densities": shares(others.mean(1)),
        **{
            key: shares(torch.stack([fit.tensors[key] for fit in fits]))
            for key in ("accuracy", "unseen_accuracy")
        },
        "seed_losses": losses.tolist(),
        "unseen_seed_losses": unseen.tolist(),
        "emptied": [name for name, each in by_group.items() if (each == 0).any()],
        "steps": max(fit.notes["steps"] for fit in fits),
    }


def verdict(rows: Sequence[Row]) -> str:
    """Which policy has the lowest loss on unseen users under one dynamics, and how sure that is."""
    policies = [row for row in rows if row["policy"] != YARDSTICK]
    best, *rest = sorted(policies, key=lambda row: row["unseen_loss"]["value"])
    loss = best["unseen_loss"]
    text = f"Under {best['dynamics']}, {best['policy']} has "
    text += f"{'the lowest' if rest else 'a'} terminal loss on unseen users ({loss['value']:.3f})"
    if close := [row["policy"] for row in rest if row["unseen_loss"]["low"] <= loss["high"]]:
        text += f", but its interval overlaps that of {', '.join(close)}"
    elif rest:
        text += ", outside every other policy's interval"
    for row in (row for row in rows if row["policy"] == YARDSTICK):
        ours, fixed = (torch.tensor(each["unseen_seed_losses"]) for each in (best, row))
        gap = estimate(ours - fixed, least=-float("inf"))
        text += (
            f". Paired by seed, it differs from the best fixed classifier by "
            f"{gap['value']:+.3f} [{gap['low']:+.3f}, {gap['high']:+.3f}]"
        )
    if (on_met := min([best, *rest], key=lambda row: row["loss"]["value"])) is not best:
        text += f". On the users that it met, {on_met['policy']} has the lowest loss"
    return f"{text}."
