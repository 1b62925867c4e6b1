"""The tutorial's navigation task: imitating two paths through a maze, with a bound on the slope.

    python -m benchmarks.requirements_smoothness

The room, its grid and the paths' ends are those of Cerviño et al. (2023), from their repository
JuanCervino/smoothbench. The labels are the velocities along two shortest paths. The unlabelled
positions are the grid's, which keep clear of the walls, so no edge of their neighbourhood graph
crosses one. Every setting that is run is reported, over five seeds.
"""

from functools import cache, partial

import torch
from scipy.sparse.csgraph import dijkstra
from torch import nn

import selfhealing as sh
from benchmarks.measure import header, row
from selfhealing._internal.torch.state import seeded
from selfhealing.harness.core.stats import Interval

ROOM, GOAL, ORIGINS = torch.tensor([20.0, 10.0]), torch.tensor([19.0, 1.0]), ([1, 9], [14, 1])
TICK, TICKS, ARRIVED, STARTS = 0.1, 200, 0.5, 200
EPOCHS, SEEDS = 600, range(5)
METHODS = {
    "plain": {},
    "weight decay 0.1": {"decay": 0.1},
    **{f"slope at most {level}": {"level": level} for level in (12, 8, 4)},
}


class Centred(nn.Module):
    def forward(self, points):
        return (points - ROOM / 2) / 2


def clear(points, by):
    """Whether each point is in the room, and `by` away from both walls."""
    x, y = points.T
    first = ((x - 5).abs() < 0.05 + by) & (y > 3 - by)
    second = ((x - 15).abs() < 0.05 + by) & (y < 7 + by)
    return ((points >= 0) & (points <= ROOM)).all(1) & ~first & ~second


@cache
def demonstrations():
    """The grid, and the positions and velocities along the shortest paths over it."""
    grid = torch.cartesian_prod(torch.linspace(0, 20, 49), torch.linspace(0, 10, 25))
    grid = grid[clear(grid, 0.4)]
    nodes = torch.cat([grid, torch.tensor(ORIGINS), GOAL[None]])
    lengths = torch.cdist(nodes, nodes)
    edges = lengths.where(lengths < 0.6, 0)
    onward = dijkstra(edges.numpy(), indices=len(nodes) - 1, return_predecessors=True)[1]
    visited = []
    for node in range(len(grid), len(nodes) - 1):
        while onward[node] >= 0:
            visited.append(node)
            node = onward[node]
    return grid, nodes[visited], (nodes[onward[visited]] - nodes[visited]) / TICK


@torch.no_grad()
def arrivals(policy, points):
    """The share of walkers that reach the goal before they hit a wall or leave the room."""
    going, arrived = clear(points, 0), torch.zeros(len(points), dtype=torch.bool)
    for _ in range(TICKS):
        step = TICK * policy(points)
        for part in torch.linspace(0.1, 1, 10):  # a step is longer than a wall is thick
            going &= clear(points + part * step, 0)
        points = points + step
        arrived |= going & ((points - GOAL).norm(dim=1) < ARRIVED)
        going &= ~arrived
    return float(arrived.float().mean())


def trained(seed, level=None, decay=0):
    """The share that arrives, and the squared error on the labels."""
    grid, positions, velocities = demonstrations()
    with seeded(seed):
        starts = ROOM * torch.rand(2 * STARTS, 2)
        layers = nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2)
        model = nn.Sequential(Centred(), *layers)
    # The baselines train on the same batches, with no weight on the bound.
    bound = [{"name": "smoothness", "level": level or 1, "neighbours": 4}]
    trainer = "primal-dual" if level else {"name": "penalty", "weight": 0}
    options = {"epochs": EPOCHS, "batch_size": 256, "optimiser_options": {"weight_decay": decay}}
    train = partial(sh.train, confidence=None, held_out=None, seed=seed, **options)
    train(model, (positions, velocities), bound, trainer=trainer, unlabelled=grid)
    error = nn.functional.mse_loss(model(positions).detach(), velocities)
    return arrivals(model, starts[clear(starts, 0.2)][:STARTS]), float(error)


def main():
    header("method", "arrives %", "gain on plain, points", "error on the labels")
    shares = {}
    for name, options in METHODS.items():
        shares[name], errors = torch.tensor([trained(seed, **options) for seed in SEEDS]).T
        arrives = Interval.of_mean(100 * shares[name], 0, 100)
        gain = Interval.of_mean(100 * (shares[name] - shares["plain"])) if options else ""
        row(name, arrives, gain, f"{errors.mean():.2f}")


if __name__ == "__main__":
    main()
