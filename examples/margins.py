"""Figures 3.2, 3.3 and 3.7 of the dissertation: what projection does to a classifier's margin.

    python examples/margins.py FOLDER

Writes plane.png, curve.png and margins.png. The last needs CIFAR-10, and about five minutes.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import selfhealing as sh
from selfhealing.api.attack import Target
from selfhealing.api.threat import Ball
from selfhealing.datasets.cifar import CIFAR10
from selfhealing.harness.runs.pages.plots import panels
from selfhealing.plugins.attacks.pgd import PGD
from selfhealing.plugins.models.resnet20 import published_resnet20

RANKS, HEADS, SAMPLES = (30, 100, 300, 1000, 3072), 20, 16
THREATS = {"Linf 1/255": Ball(norm="linf", eps=1 / 255), "L2 0.25": Ball(norm="l2", eps=0.25)}


def projected(model, inputs, rank):
    embedding = {"name": "pca", "rank": rank}
    controller = {"name": "greedy", "c": 0}
    return sh.heal(model, inputs, sites=["input"], embedding=embedding, controller=controller)


def plane():
    """Two classes on a line, and a boundary that runs almost along it."""
    labels = torch.arange(120) % 2
    along = (2 * labels - 1) * (0.8 + torch.rand(120))
    points = torch.stack([along, 0.5 * along], 1) + 0.02 * torch.randn(120, 2)
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[-0.3, 0.95]])
    healed = projected(model, points, 1)
    result = sh.evaluate(healed, (points, labels), norm="l2", eps=0.5, bounds=None)
    attacked = result.baseline.adversarial
    x, y = torch.meshgrid(*[torch.linspace(-2.5, 2.5, 300)] * 2, indexing="xy")
    grid = torch.stack([x, y], 2).flatten(0, 1)
    figure, axes = panels(4)
    off = (healed.states(grid)[0][:, 0] - grid).square().sum(1)
    shown = {
        f"No control: {result.baseline.robust.value:.0%} robust": (model(grid) > 0, attacked),
        "Reconstruction loss": (off, attacked),
        f"After control: {result.oblivious.value:.0%} oblivious": (
            model(grid) > 0,
            healed.states(attacked)[0][:, 0],
        ),
        f"The healed boundary: {result.robust.value:.0%} robust": (
            healed(grid) > 0,
            result.adversarial,
        ),
    }
    colours = [("#0072b2", "#d55e00")[label] for label in labels]
    for each, (title, (field, moved)) in zip(axes, shown.items(), strict=True):
        shades = "Greys" if field is off else "coolwarm"
        each.pcolormesh(
            x, y, field.float().reshape(x.shape), cmap=shades, alpha=0.6 if field is off else 0.2
        )
        each.scatter(*points.T, c=colours, s=10, label="clean")
        each.scatter(*moved.T, c=colours, s=16, marker="x", linewidths=0.8, label="attacked")
        each.set(title=title, aspect="equal")
    axes[0].legend(loc="upper left")
    return figure


def curve():
    """Two classes on a curve, whose boundary runs close beside it."""
    along = torch.linspace(-2.5, 2.5, 400)
    manifold = torch.stack([along, 0.5 * (1.5 * along).tanh()], 1)
    points = manifold[(along.abs() > 1) & (along.abs() < 2)][::8]
    x, y = torch.meshgrid(*[torch.linspace(-2.5, 2.5, 300)] * 2, indexing="xy")
    grid = torch.stack([x, y], 2).flatten(0, 1)

    def side(inputs):
        return inputs[:, 1] > 0.1 * inputs[:, 0]

    plain, controlled = side(grid), side(manifold[torch.cdist(grid, manifold).argmin(1)])
    apart = torch.cdist(points, grid)
    euclidean, widened = (
        apart.where(each != side(points)[:, None], torch.inf).min() for each in (plain, controlled)
    )
    arc = manifold[(along >= 0) & (along <= 1)].diff(dim=0).norm(dim=1).sum()
    shown = {
        f"Manifold margin {arc:.2f}": (None, 0),
        f"Euclidean margin {euclidean:.2f}": (plain, euclidean),
        "Four regions": (plain + 2 * controlled, 0),
        f"Margin after projection {widened:.2f}": (controlled, widened),
    }
    figure, axes = panels(4)
    for each, (title, (field, radius)) in zip(axes, shown.items(), strict=True):
        if field is not None:
            each.pcolormesh(x, y, field.float().reshape(x.shape), cmap="coolwarm", alpha=0.25)
        if radius:
            each.contour(x, y, apart.amin(0).reshape(x.shape), [radius], colors="#e69f00")
        each.plot(*manifold.T, color="#009e73")
        each.scatter(*points.T, c=[("#0072b2", "#d55e00")[int(s)] for s in side(points)], zorder=3)
        each.set(title=title, aspect="equal", xlim=(-2.5, 2.5), ylim=(-2.5, 2.5))
    return figure


def accuracies(model, healed_models, x):
    """By rank: clean, then oblivious and robust under each threat. Labels are the model's own."""
    labels = model(x).argmax(1)

    def attacked(target, threat):
        return PGD(steps=10).propose(Target(target), threat.around(x, (0, 1)), labels)

    plain = [attacked(model, threat) for threat in THREATS.values()]
    for healed in healed_models:
        right = [clean := healed(x).argmax(1) == labels]
        for threat, examples in zip(THREATS.values(), plain, strict=True):
            right.append(oblivious := healed(examples).argmax(1) == labels)
            right.append(clean & oblivious & (healed(attacked(healed, threat)).argmax(1) == labels))
        yield torch.stack(right).float().mean(1)


def margins():
    """Random two-class heads on the published ResNet-20's features, each on images of its own."""
    data, model = CIFAR10().load(), published_resnet20().requires_grad_(False)
    train = data.train.split(5000, 0)[0].take()[0]
    tests = data.test.split(HEADS * SAMPLES, 0)[0].take()[0].split(SAMPLES)
    features = model[:-1](train[:500])
    # The subspaces are the input's, so they serve every head.
    healed_models, found = [projected(model, train, rank) for rank in RANKS], []
    for x in tests:
        model.linear = nn.Linear(64, 2)
        model.linear.bias[1] -= model.linear(features).diff().median()
        found.append(torch.stack(list(accuracies(model, healed_models, x))))
    spread, mean = torch.std_mean(torch.stack(found), 0)
    for rank, row in zip(RANKS, mean, strict=True):
        print(f"rank {rank}:", *(f"{each:.1%}" for each in row))
    figure, axes = panels(len(THREATS))
    for number, (each, title) in enumerate(zip(axes, THREATS, strict=True)):
        columns = {"clean": 0, "oblivious": 1 + 2 * number, "robust": 2 + 2 * number}
        for (name, column), colour in zip(
            columns.items(), ("#9aa3b2", "#e69f00", "#0072b2"), strict=True
        ):
            each.errorbar(RANKS, mean[:, column], spread[:, column], color=colour, label=name)
        each.set(title=title, xscale="log", xlabel="rank of the subspace", ylim=(0, 1.02))
    axes[0].set_ylabel("accuracy over 20 random heads")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else ".")
    torch.manual_seed(0)
    with torch.no_grad():
        for draw in (plane, curve, margins):
            draw().savefig(folder / f"{draw.__name__}.png", dpi=90)
