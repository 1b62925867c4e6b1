"""A method of healing and a task, as a user would write them outside the package."""

from typing import ClassVar

import torch

import selfhealing as sh
from selfhealing.api import Method, PredictionTask
from selfhealing.api.allowance import shrink_to_allowance
from selfhealing.api.cost import Allowance


class WithinFactor(PredictionTask):
    """The model predicts a positive amount, and is right within a factor of it."""

    measure: ClassVar[str] = "share within the factor"
    factor: float = 1.5

    def read(self, output):
        return output

    def lead(self, scores, labels):
        amounts = scores[:, 0]
        return torch.maximum(amounts - self.factor * labels, labels / self.factor - amounts)

    def answers(self, scores, labels):
        return scores[:, 0]

    def training_loss(self, scores, labels):
        return (scores[:, 0] - labels).square()


class Denoising(Method):
    """Trains a correction of the input on noisy copies of the data, in a loop of its own."""

    noise: float = 0.1
    steps: int = 200

    def completed(self, given):
        return {"sites": ["input"], "embedding": "residual", "controller": "learned", **given}

    def cost(self, fitting, sites):
        return 3 * self.steps * len(fitting.data.samples)

    def fit(self, fitting, sites):
        allowance = fitting.settings.allowance(Allowance(0.05))
        held = fitting.hold_out(allowance)
        healed = fitting.close_loop(sites, fitting.data.batches())
        untrained = {name: value.clone() for name, value in healed.law.state_dict().items()}
        inputs, labels = fitting.data.samples.take()
        optimiser = torch.optim.Adam(healed.law.parameters(), 0.003)
        for _ in range(self.steps):
            with torch.enable_grad():
                output = healed(inputs + self.noise * torch.randn_like(inputs))
                fitting.data.task.output_loss(output, labels).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        return healed.add_to_summary(**shrink_to_allowance(healed, untrained, held, allowance))


@sh.hookimpl
def register_methods():
    yield sh.Ref("denoising", Denoising)


@sh.hookimpl
def register_tasks():
    yield sh.Ref("within-factor", WithinFactor)
