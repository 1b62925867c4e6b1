"""What the simulator does, and what it lets a policy see."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.api.classifier import Classifier
from selfhealing.api.retention import density_loss
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.harness.retention.experiment import POLICIES
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import BudgetedSimulator, RetentionSystem
from selfhealing.harness.retention.yardstick import best_fixed
from selfhealing.plugins.dynamics.churn import Bernoulli, ThreeStrikes

LINEAR = Classifier((2, 2))


def blobs(users=100, **start):
    table = TwoBlobs(size=2 * users).table()
    return Population.drawn(table.train, table.groups, users, start, 0)


def test_episodes_start_at_the_given_densities_with_different_users():
    system = RetentionSystem(blobs(Minority=0.25), Bernoulli(), 3, 0)
    system.reset(4)
    assert torch.allclose(system.densities(), torch.tensor([0.6, 0.25]))
    assert len(system.state.present.unique(dim=0)) == 4


def test_an_influx_arrives_at_its_step_in_its_group():
    influx = [{"step": 2, "group": "minority", "share": 0.5}]
    system = RetentionSystem(blobs(), Bernoulli(stay_right=1, comeback=0, influx=influx), 3, 0)
    found = system.trajectories(torch.ones(3, 200, dtype=torch.bool), 200).mean(1)
    expected = [[0.6, 0.4], [0.6, 0.4], [0.6, 0.7], [0.6, 0.7]]
    assert found.numpy() == pytest.approx(np.array(expected), abs=0.01)


def test_an_observation_is_exactly_the_users_present():
    population = blobs()
    system = RetentionSystem(population, Bernoulli(), 4, 0)
    simulator = BudgetedSimulator(system, 8)
    seen = simulator.reset(2)
    for _ in range(4):
        present = system.state.present.any(0)
        assert 0 < present.sum() < 200
        assert torch.equal(seen.users.features, population.users.features[present])
        assert torch.equal(seen.present, system.state.present[:, present])
        seen = simulator.step(seen.users.labels)
    with pytest.raises(sh.InputError, match="no episode is running"):
        simulator.step(seen.users.labels)
    with pytest.raises(sh.InputError, match="1 episodes, with 0 left"):
        simulator.reset(1)


class EvenUsersOnly(Population):
    def first_users(self, episodes, random):
        return (self.users.ids % 2 == 0).repeat(episodes, 1)


@pytest.mark.parametrize("name", POLICIES)
def test_no_policy_depends_on_users_who_never_take_part(name):
    def fitted(changed):
        population = blobs()
        users = population.users
        users = replace(
            users,
            features=users.features.where(~changed[:, None], -users.features),
            labels=users.labels.where(~changed, 1 - users.labels.flip(0)),
        )
        population = EvenUsersOnly(users, population.groups, population.start)
        simulator = BudgetedSimulator(RetentionSystem(population, Bernoulli(comeback=0), 3, 0), 30)
        with seeded(0):
            weights = build("policy", name).fit(simulator, LINEAR).weights
        assert simulator.spent == 30
        return weights

    ids = torch.arange(200)
    original = fitted(ids < 0)
    assert torch.equal(fitted(ids % 2 == 1), original)
    assert not torch.equal(fitted(ids % 20 == 0), original)


def test_the_yardstick_is_as_good_as_the_best_line_on_a_fine_grid():
    system = RetentionSystem(blobs(), Bernoulli(), 60, 0)
    users = system.population.users

    def loss(right):
        accuracy = right.float().unflatten(-1, (2, 100)).mean(-1)
        return density_loss(0.1 / 0.6 + (0.1 / 0.105 - 0.1 / 0.6) * accuracy, system.sizes)

    angles, offsets = torch.linspace(0, 2 * torch.pi, 360), torch.linspace(-2, 2, 161)
    heights = torch.stack([angles.cos(), angles.sin()], 1) @ users.features.T
    grid = loss((heights[:, None] > offsets[:, None]) == users.labels).min()
    found = LINEAR.predict(best_fixed(system, LINEAR).weights[0], users.features) == users.labels
    assert loss(found).item() == pytest.approx(grid.item(), abs=0.012)
    assert grid > loss(torch.ones(200)) + 0.1  # no line serves both groups


def test_taking_turns_keeps_everyone_under_three_strikes():
    system = RetentionSystem(blobs(), ThreeStrikes(), 60, 0)
    turns = system.population.users.groups == torch.arange(60)[:, None] % 2
    assert system.trajectories(turns, 4)[-1].mean() > 0.99


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dynamics", ["bernoulli", "three-strikes"])
def test_gymnasium_accepts_the_environment(dynamics):
    check_env(sh.RetentionEnv(dynamics=dynamics, users=20), skip_render_check=True)


def test_the_environment_hides_absent_users_and_rewards_keeping_them():
    dynamics = {"name": "bernoulli", "stay_right": 1, "stay_wrong": 0, "comeback": 0}
    env = sh.RetentionEnv(dynamics=dynamics, horizon=2, users=20)
    seen, _ = env.reset(seed=0)
    absent = seen["present"] == 0
    assert absent.sum() == 20
    assert not seen["features"][absent].any()
    assert set(seen["labels"][absent]) == set(seen["groups"][absent]) == {-1}
    seen, reward, done, *_ = env.step(seen["labels"].clip(0))
    assert (reward, done) == (pytest.approx(np.log([0.6, 0.4]).mean()), False)
    seen, reward, done, *_ = env.step(1 - seen["labels"].clip(0))
    assert (reward, done) == (pytest.approx(np.log(0.5 / 20)), True)


def test_fresh_episodes_meet_other_users_until_the_pool_is_spent():
    table = TwoBlobs(size=60).table()
    usual, pool = (Population.drawn(table.train, table.groups, n, {}, 0) for n in (10, 30))
    everyone = replace(usual, start=torch.ones(2)), replace(pool, start=torch.ones(2))
    simulator = BudgetedSimulator(RetentionSystem(everyone[0], Bernoulli(), 2, 0), 20, everyone[1])
    first, *others, again = (simulator.reset(1, fresh=True).users for _ in range(4))
    assert len(torch.cat([each.features for each in (first, *others)]).unique(dim=0)) == 60
    assert torch.equal(first.ids, again.ids)
    assert simulator.reset(1).users.ids.tolist() == list(range(20))
