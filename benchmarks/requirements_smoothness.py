"""The tutorial's navigation task: imitating a few paths through a door, with a bound on the slope.

    python -m benchmarks.requirements_smoothness OUT.json

A 20 × 10 room has a wall across its middle. The labels are an expert's directions along a few
paths to the goal. The unlabelled positions cover the floor, so no edge of their neighbourhood
graph crosses the wall. The tutorial gives none of these sizes. Each method's setting is chosen on
other seeds than those that are reported.
"""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import nn

import selfhealing as sh
from selfhealing._torch.state import seeded
from selfhealing.harness.core.stats import Interval

HALF, DOOR, GOAL = torch.tensor([10.0, 5.0]), 1.5, torch.tensor([9.0, -4.0])
PATHS, STEP, STARTS = 4, 0.2, 200
TUNING, REPORTED = range(100, 103), range(10)
SETTINGS = {"erm": [0], "weight decay": [1e-4, 1e-3, 1e-2], "smoothness": [0.25, 0.5, 1]}


def free(points):
    x, y = points.abs().T
    return (points.abs() <= HALF).all(1) & ((x > 0.5) | (y < DOOR))


def anywhere(count):
    points = HALF * (2 * torch.rand(2 * count, 2) - 1)
    return points[free(points)][:count]


def expert(points):
    """Towards the door's near side, through it, and then to the goal."""
    x, y = points.T
    aim = torch.where(((x < -0.5) & (y.abs() > 0.5))[:, None], torch.tensor([-1.0, 0]), GOAL)
    aim = torch.where(((x < 0.6) & (y.abs() <= 0.5))[:, None], torch.tensor([1.5, 0]), aim)
    aim = torch.where(((x.abs() <= 0.5) & (y.abs() > 0.5))[:, None], torch.tensor([1.5, 0]), aim)
    return nn.functional.normalize(aim - points, dim=1)


@torch.no_grad()
def walk(policy, points):
    """Which walkers come within a unit of the goal before they hit anything, and their paths."""
    going, arrived, visited = free(points), torch.zeros(len(points), dtype=torch.bool), []
    for _ in range(300):
        visited.append(points[going])
        points = points + STEP * nn.functional.normalize(policy(points), dim=1)
        arrived |= going & ((points - GOAL).norm(dim=1) < 1)
        going &= free(points) & ~arrived
    return arrived, torch.cat(visited)


def success(method, setting, seed):
    with seeded(seed):
        labelled = walk(expert, anywhere(PATHS))[1]
        floor, starts = anywhere(600), anywhere(STARTS)
        model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2))
    assert walk(expert, starts)[0].all()
    # The baselines train on the same batches, with no weight on the bound.
    smooth = method == "smoothness"
    bound = [{"name": "smoothness", "level": setting if smooth else 1}]
    trainer = "primal-dual" if smooth else {"name": "penalty", "weight": 0}
    decay = {"weight_decay": setting if method == "weight decay" else 0}
    train = partial(sh.train, confidence=None, held_out=None, epochs=100, batch_size=256, seed=seed)
    data = (labelled, expert(labelled))
    train(model, data, bound, trainer=trainer, unlabelled=floor, optimiser_options=decay)
    return float(walk(model, starts)[0].float().mean())


def main(out):
    rows, shares = {}, {}
    for method, settings in SETTINGS.items():
        tried = {s: sum(success(method, s, n) for n in TUNING) / len(TUNING) for s in settings}
        best = max(tried, key=tried.get)
        shares[method] = torch.tensor([success(method, best, seed) for seed in REPORTED])
        rows[method] = {
            "tried": tried,
            "success": asdict(Interval.of_mean(shares[method], 0, 1)),
            "gain on erm": asdict(Interval.of_mean(shares[method] - shares["erm"])),
        }
        print(method, rows[method], flush=True)
    Path(out).write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
