"""The default solver beside literal Algorithm 1, on a CNN with learnt embeddings."""

import time

import pytest
import torch

import selfhealing as sh
from benchmarks.subjects import MODELS, SMALL_CNN, Subject
from selfhealing.harness.healing.healed import Healed
from selfhealing.plugins.controllers.pmp import PMP


def solved(fitted, inputs, **options):
    """The mean cost at the start and the end, and the least CPU time of three solves."""
    law = PMP(**options).restore(fitted.law.projections, {})
    healed, times = Healed(fitted.model, fitted.sites, law, fitted.recipe), []
    for _ in range(3):
        start = time.process_time()
        healed(inputs)
        times.append(time.process_time() - start)
    return *law.status.costs.mean(1)[[0, -1]].tolist(), min(times)


@pytest.mark.parametrize("rate", [0.1, 0.01, 0.001])
def test_lbfgs_reaches_algorithm_1s_cost_in_a_third_of_its_time(fitted, rate):
    healed, inputs = fitted
    greedy, literal, slow = solved(healed, inputs, solver="msa", learning_rate=rate)
    _, cost, fast = solved(healed, inputs)
    print(f"\ngreedy {greedy:.2f}; msa at {rate}: {literal:.2f} in {slow:.2f} s; ", end="")
    print(f"lbfgs {cost:.2f} in {fast:.2f} s")
    assert cost <= literal
    assert fast <= slow / 3


@pytest.fixture(scope="module")
def fitted():
    model, data = Subject("fashion-mnist", SMALL_CNN, "erm", "linf", 0.1, 1).load(MODELS)
    embedding = {"name": "fcn", "width": 8, "epochs": 1}
    healed = sh.heal(model.requires_grad_(False), data.train.split(6000, 0)[0], embedding=embedding)
    clean = data.test.take(slice(64))[0]
    return healed, (clean + 0.1 * torch.randn_like(clean).sign()).clamp(0, 1)
