"""Smoothness along the data's manifold, seen as a neighbourhood graph (Cerviño et al., 2023)."""

from functools import cache

import torch
from pydantic import Field, PositiveInt
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.requirements import Batch, Part, Requirement, Task


class Smoothness(Plugin):
    """‖f(x) − f(x′)‖ ≤ level·‖x − x′‖ for every sample x and its nearest training samples x′.

    f gives class probabilities or, under a loss of the user's, the model's output. No labels are
    used, so unlabelled samples are bound too. Copies of x are not its neighbours.
    """

    level: Number = Field(ge=0)
    """The Lipschitz constant along the graph's edges."""
    neighbours: PositiveInt = 5
    """Edges from each sample."""
    per_sample: bool = True
    """With false, the level binds only the mean of each sample's steepest slope."""

    def requirement(self, task: Task) -> Requirement:
        nodes = task.train.samples.take()[0].unique(dim=0)
        if len(nodes) <= self.neighbours:
            raise InputError(f"{self.neighbours} neighbours need more than {len(nodes)} inputs")
        index = NearestNeighbors(n_neighbors=self.neighbours + 1).fit(nodes.flatten(1).numpy())

        @cache
        def edges(part: Part) -> Tensor:
            inputs = part.samples.take()[0].flatten(1).to(nodes.dtype)
            near = torch.from_numpy(index.kneighbors(inputs.numpy(), return_distance=False))
            itself = (nodes[near[:, 0]].flatten(1) == inputs).all(1, keepdim=True)
            return torch.where(itself, near[:, 1:], near[:, :-1])

        def slopes(batch: Batch) -> Tensor:
            others = nodes[edges(batch.part)[batch.rows].T].to(batch.inputs)
            points = torch.cat([batch.inputs[None], others])
            with batch.deployed():
                outputs = batch.predict(points.flatten(0, 1))
            outputs = (outputs if task.loss else outputs.softmax(1)).reshape(*points.shape[:2], -1)
            rise = (outputs[1:] - outputs[0]).norm(dim=2)
            run = (others - batch.inputs).flatten(2).norm(dim=2)
            slope: Tensor = rise / run.clamp(min=1e-12)
            return slope.amax(0)

        return Requirement(("slope to neighbours",), self.level, slopes, per_sample=self.per_sample)
