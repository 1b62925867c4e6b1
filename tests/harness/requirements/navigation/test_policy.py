import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import selfhealing as sh
from selfhealing.harness.requirements.navigation.experience import Experience

SMALL = {"map": [".....", ".....", "S.A.G"], "slip": 0.2, "stop": 0.1}


def test_it_follows_gymnasiums_interface():
    env = sh.NavigationEnv()
    check_env(env, skip_render_check=True)
    assert env.reset(seed=0)[0] == 28


def test_the_linear_program_solves_a_case_known_by_hand():
    grid = sh.NavigationEnv(map=["ASG"], slip=0.4, stop=0.5).grid
    policy, _ = grid.optimum({"A": 1})
    # Going right: arrive with 0.5·0.7, hit with 0.5·0.1, and stay with 0.5·0.2.
    assert grid.values(policy) == pytest.approx([0.35 / 0.9, 0.05 / 0.9])
    assert grid.optimum({"A": 0.05}) is None


def test_episodes_agree_with_the_exact_values():
    env = sh.NavigationEnv(**SMALL)
    policy = np.tile([0.2, 0.6, 0.1, 0.1], (15, 1))
    seen = Experience(env, ["A"], seed=0)
    exact = env.grid.values(policy)
    assert seen.play(policy, 5000).mean(0) == pytest.approx(exact, abs=0.02)
    assert seen.judge(policy, 200) == pytest.approx(exact, abs=0.02)


@pytest.mark.slow
def test_policy_gradient_nears_the_linear_program():
    env = sh.NavigationEnv(**SMALL)
    best, (price,) = env.grid.optimum({"A": 0.025})
    assert price > 0.1
    result = sh.train_policy(env, {"A": 0.025}, iterations=400, test_episodes=2000, confidence=None)
    reward, cost = env.grid.values(result.policy)
    assert result.met
    assert cost < 0.028
    assert reward == pytest.approx(env.grid.values(best)[0], abs=0.015)
    assert result.reward.low - 0.01 < reward < result.reward.high + 0.01


def test_fresh_episodes_decide_whether_a_policy_is_safe():
    env = sh.NavigationEnv(map=["ASG"], slip=0.4, stop=0.5)  # the best policy hits A with 1/18
    few, many = (
        sh.train_policy(env, {"A": 0.08}, iterations=20, test_episodes=n) for n in (20, 4000)
    )
    assert (few.status, many.status) == ("undecided", "met")
    assert env.grid.values(many.policy)[1] < many["cost of A"].bound < 0.08


def test_an_impossible_level_is_called_so():
    env = sh.NavigationEnv(map=["ASG"], slip=0.4)
    result = sh.train_policy(env, {"A": 0.01}, iterations=20, test_episodes=100)
    assert result.verdict.startswith("Looks infeasible: cost of A")


@pytest.mark.parametrize(
    ("name", "message"), [("CartPole-v1", "must be Discrete"), ("FrozenLake-v1", "must map")]
)
def test_an_unsuitable_environment_is_refused(name, message):
    with pytest.raises(sh.InputError, match=message):
        sh.train_policy(gymnasium.make(name), {"hole": 0.1})
