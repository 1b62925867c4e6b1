"""Figures 3.2 and 3.7 of the dissertation: what projecting on a subspace does to the margin.

    python examples/margins.py FOLDER

Writes plane.png and margins.png. The second needs Fashion-MNIST, and about seven minutes.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import selfhealing as sh
from selfhealing.datasets.fashion import FashionMNIST
from selfhealing.harness.report.plots import panels
from selfhealing.plugins.models.small import MLP
from selfhealing.plugins.trainers.erm import ERM

RANKS, HEADS, SAMPLES = (5, 10, 25, 50, 100, 200, 400, 784), 20, 100
THREATS = {"Linf 0.03": {"norm": "linf", "eps": 0.03}, "L2 0.5": {"norm": "l2", "eps": 0.5}}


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


def margins():
    """Random two-class heads on trained features. A sample's label is the head's own answer."""
    data = FashionMNIST().load()
    with torch.enable_grad():
        ERM(epochs=2).train(model := MLP(hidden=(128, 64)).build(data), data)
    train, test = data.train.split(5000, 0)[0].take()[0], data.test.split(SAMPLES, 0)[0].take()[0]
    found = torch.zeros(len(RANKS), HEADS, 1 + 2 * len(THREATS))
    features = nn.Sequential(*list(model)[:-1])(train)
    model.head = nn.Linear(64, 1)
    # The subspaces are the input's, so they serve every head.
    healed_models = [projected(model, train, rank) for rank in RANKS]
    for head in range(HEADS):
        model.head.reset_parameters()
        model.head.bias -= model.head(features).median()
        labels = (model(test)[:, 0] > 0).long()
        for row, healed in enumerate(healed_models):
            results = [
                sh.evaluate(healed, (test, labels), **each, effort="quick")
                for each in THREATS.values()
            ]
            shares = [results[0].clean, *(s for r in results for s in (r.oblivious, r.robust))]
            found[row, head] = torch.tensor([share.value for share in shares])
    figure, axes = panels(len(THREATS))
    mean, spread = found.mean(1), found.std(1)
    print(
        *(
            f"rank {r}: {row.round(decimals=3).tolist()}"
            for r, row in zip(RANKS, mean.double(), strict=True)
        ),
        sep="\n",
    )
    for number, (each, title) in enumerate(zip(axes, THREATS, strict=True)):
        columns = {"clean": 0, "oblivious": 1 + 2 * number, "robust": 2 + 2 * number}
        for (name, column), colour in zip(
            columns.items(), ("#9aa3b2", "#e69f00", "#0072b2"), strict=True
        ):
            each.errorbar(RANKS, mean[:, column], spread[:, column], color=colour, label=name)
        each.set(title=title, xscale="log", xlabel="rank of the subspace", ylim=(0, 1.02))
    axes[0].set_ylabel("accuracy over 20 random heads")
    axes[0].legend()
    return figure


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else ".")
    torch.manual_seed(0)
    with torch.no_grad():
        plane().savefig(folder / "plane.png", dpi=90)
        margins().savefig(folder / "margins.png", dpi=90)
