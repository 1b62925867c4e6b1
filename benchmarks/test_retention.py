"""The simulator's cost against the number of users, and the steps that optimal control needs."""

from dataclasses import replace

import pytest
import torch

from selfhealing._internal.registry.lookup import build
from selfhealing.api.classifier import Classifier
from selfhealing.api.table import TableRows
from selfhealing.harness.retention.metrics import summary
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import BudgetedSimulator, RetentionSystem
from selfhealing.harness.retention.study import trials
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.harness.runs.source import locate

HORIZON = 20


@pytest.mark.parametrize("users", [10_000, 100_000, 1_000_000])
@pytest.mark.parametrize("dynamics", ["bernoulli", "three-strikes"])
def test_an_episode(benchmark, dynamics, users):
    """All that a policy pays for: observing, predicting and moving on."""
    torch.manual_seed(0)
    ids, features, classifier = torch.arange(users), torch.randn(users, 2), Classifier((2, 2))
    rows = TableRows(features, (features[:, 0] > 0).long(), ids % 2, ids)
    population = Population.drawn(rows, ("even", "odd"), users, {}, 0)
    system, weights = (
        RetentionSystem(population, build("dynamics", dynamics), HORIZON, 0),
        classifier.initial(),
    )

    def episode():
        simulator = BudgetedSimulator(system, HORIZON)
        seen = simulator.reset(1)
        for _ in range(HORIZON):
            seen = simulator.step(classifier.predict(weights, seen.users.features))
        return simulator.spent

    assert benchmark.pedantic(episode, rounds=3) == HORIZON
    if benchmark.stats:
        cost = 1e9 * benchmark.stats["min"] / (users * HORIZON)
        benchmark.extra_info["nanoseconds for each user and step"] = cost


def test_optimal_control_reaches_the_final_loss_of_ppo_in_a_tenth_of_its_steps(benchmark):
    experiment = read_experiment(locate("retention-blobs-individual"))
    jobs = trials(experiment, experiment.data.table())

    def loss(policy, steps):
        chosen = [replace(job, steps=steps) for cell, job in jobs if cell == ("bernoulli", policy)]
        return summary([job() for job in chosen], chosen[0])["loss"]

    ppo = loss("ppo", experiment.steps)
    control = benchmark.pedantic(loss, ("optimal-control", experiment.steps // 10))
    benchmark.extra_info.update({"ppo": ppo, "optimal-control": control})
    assert control["value"] <= ppo["value"]
