"""An adversarial loss is judged by the default suite."""

import pytest
import torch
from torch import nn

from selfhealing._internal.registry.lookup import build
from selfhealing.api.data import Samples
from selfhealing.api.measurement import measured
from selfhealing.api.requirements import Part, Task
from selfhealing.harness.requirements.adversary import judged


class Rounded(nn.Module):
    def forward(self, inputs):
        return (255 * inputs).round() / 255


def losses(model, x, y, **threat):
    """Each sample's loss under the attack that trains, and as it is judged."""
    task = Task(Part(Samples.of(x, y)), bounds=(0, 1))
    wanted = [build("constraint", {"name": "adversarial-loss", "level": 1, **threat})]
    wanted = [each.requirement(task) for each in wanted]
    found = (how(model, task, task.train, wanted) for how in (measured, judged))
    return [each.readings[0].samples[:, 0] for each in found]


@pytest.mark.slow
def test_rounding_hides_no_loss_even_of_samples_that_are_already_wrong():
    linear, eps = nn.Linear(20, 2), 51 / 255
    x, y = torch.randint(60, 195, (24, 20)) / 255, torch.arange(24) % 2
    lead = (linear(x) @ torch.tensor([-1.0, 1.0])).detach() * (2 * y - 1)
    reach = eps * (linear.weight[1] - linear.weight[0]).abs().sum().item()
    exact = nn.functional.softplus(reach - lead)
    own, suite = losses(nn.Sequential(Rounded(), linear), x, y, eps=eps)
    assert (lead < 0).any()
    assert own.mean() < 0.8 * exact.mean()
    assert suite.tolist() == pytest.approx(exact.tolist(), abs=0.01)


@pytest.mark.slow
def test_an_l1_loss_is_as_high_as_frank_wolfe_finds(mlp, digits):
    x, y = digits.test.take(torch.isin(digits.test.take()[1], torch.tensor([3, 8])))
    points = x
    for step in range(20):  # the two steepest pixels that can move by 1 are a corner of the ball
        loss = nn.functional.cross_entropy(mlp(points.requires_grad_()), y, reduction="sum")
        slope = torch.autograd.grad(loss, points)[0].flatten(1)
        room = (slope > 0).float() - x.flatten(1)
        best = torch.zeros_like(room).scatter(1, (slope * room).topk(2).indices, 1)
        points = points.detach().lerp(x + (best * room).view_as(x), 2 / (step + 2))
    simple = nn.functional.cross_entropy(mlp(points), y).item()
    own, suite = losses(mlp, x, y, norm="l1", eps=2)
    assert own.mean() < simple <= suite.mean()
