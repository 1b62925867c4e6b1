"""The parts of the model-free policies, and that each of them learns."""

import pytest
import torch

from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import density_loss
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import BudgetedSimulator, RetentionSystem
from selfhealing.plugins.dynamics.churn import Bernoulli
from selfhealing.plugins.policies import reinforcement
from selfhealing.plugins.policies.advantages import discounted
from selfhealing.plugins.policies.gradient import PPO, Reinforce
from selfhealing.plugins.policies.reinforcement import PolicyBatch
from selfhealing.plugins.policies.trpo import TRPO


def test_discounted_sums_equal_their_definition():
    assert discounted(torch.tensor([1.0, 2.0, 4.0]), 0.5).tolist() == [3, 4, 4]


def test_sums_over_episodes_give_the_textbook_clipped_objective():
    old, new = torch.randn(2, 4, 3, 9).log_softmax(2)
    actions, advantages = torch.randint(3, (4, 5, 9)), torch.randn(4, 5, 9)
    gains, losses = (
        torch.zeros_like(old).scatter_add(1, actions, part)
        for part in (advantages.clamp(min=0), advantages.clamp(max=0))
    )
    ratio = (new - old).gather(1, actions).exp()
    expected = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()
    assert PolicyBatch(None, old, gains, losses, None).improvement(new, 0.2) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("limit", [1e-3, 1e-2])
def test_a_trpo_step_gains_and_fills_its_trust_region(limit):
    features, parameters = torch.randn(50, 2), torch.randn(1, 6, requires_grad=True)

    def policy(weights):
        return Classifier((2, 2)).scores(weights, features).log_softmax(1)

    old, advantages = policy(parameters).detach(), torch.randn(1, 2, 50) / 50
    batch = PolicyBatch(policy, old, advantages, 0 * advantages, torch.full((1, 50), 1 / 50))
    TRPO(max_kl=limit).learner(parameters)(batch, 1.0)
    assert limit / 5 < batch.distance(policy(parameters)) <= limit
    assert batch.improvement(policy(parameters)) > batch.improvement(old)


@pytest.mark.parametrize(
    "policy",
    [
        Reinforce(learning_rate=0.3),
        TRPO(max_kl=0.1),
        PPO(learning_rate=0.1),
        PPO(learning_rate=0.1, credit="user"),
    ],
    ids=["pg", "trpo", "ppo", "ppo-user"],
)
def test_it_learns_from_rewards_alone(policy, monkeypatch):
    monkeypatch.setattr(reinforcement, "first_model", lambda *_: torch.zeros(6))
    table, classifier = TwoBlobs(size=200, angles=(0, 0)).table(), Classifier((2, 2))
    system = RetentionSystem(
        Population.drawn(table.train, table.groups, 100, {}, 0), Bernoulli(), 5, 0
    )
    plan, users = policy.fit(BudgetedSimulator(system, 2000), classifier), system.population.users
    right = classifier.predict(plan.weights, users.features) == users.labels
    assert right.float().mean() > 0.8
    learned, guessed = (
        density_loss(system.trajectories(each, 8)[-1], system.sizes).mean()
        for each in (right, torch.rand(right.shape) < 0.5)
    )
    assert learned < guessed - 0.3
