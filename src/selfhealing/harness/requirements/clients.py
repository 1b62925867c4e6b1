"""Simulated clients, each with its own mix of classes."""

from dataclasses import replace

import numpy as np
import torch
from pydantic import Field

from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Number, Options
from selfhealing.api.requirements import Part, Task


class Clients(Options):
    """Clients are of one size, and draw their mixes of classes from a Dirichlet distribution."""

    count: int = Field(default=10, ge=2, le=1000)
    """The number of clients."""
    concentration: Number = Field(default=0.3, ge=0.01)
    """The lower, the more the mixes differ."""
    rare: tuple[str, ...] = ()
    """Classes that are made scarce, in the training and the held-out data alike."""
    keep: Number = Field(default=0.1, gt=0, le=1)
    """The share of each rare class that is kept."""

    def divided(self, task: Task, seed: int) -> Task:
        """`task` with the clients as its groups."""
        for name in set(self.rare) - set(task.classes):
            raise unknown("class", name, task.classes)
        random = np.random.default_rng(seed)
        kept = np.array([self.keep if name in self.rare else 1.0 for name in task.classes])
        totals = kept * np.bincount(task.train.labels, minlength=len(kept)) + 1e-9
        shares = random.dirichlet([self.concentration] * len(kept), self.count) + 1e-9
        for _ in range(200):  # Sinkhorn: equal clients, which together hold each class's total
            shares /= shares.sum(1, keepdims=True)
            shares *= totals / shares.sum(0)

        def dealt(part: Part) -> Part:
            part = part.take(torch.tensor(random.random(len(part)) < kept[part.labels.numpy()]))
            edges = (shares / totals).cumsum(0)[:-1, part.labels.numpy()]
            return replace(part, groups=torch.tensor((random.random(len(part)) > edges).sum(0)))

        train = dealt(task.train)
        if train.groups is None or len(train.groups.unique()) < self.count:
            raise InputError(f"{len(train)} samples are too few for {self.count} clients")
        names = tuple(f"client {number + 1}" for number in range(self.count))
        held_out = task.held_out and dealt(task.held_out)
        return replace(task, train=train, held_out=held_out, groups=names)
