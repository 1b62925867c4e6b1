"""Safe reinforcement learning: primal-dual natural policy gradient on a softmax table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import pandas as pd
import torch
from pydantic import Field, PositiveInt
from scipy.special import softmax

from selfhealing._internal.progress.display import track
from selfhealing.api.options import Number, Options, parse
from selfhealing.harness.core.stats import Interval
from selfhealing.harness.requirements.navigation.experience import Experience
from selfhealing.harness.requirements.navigation.grid import Array
from selfhealing.harness.requirements.verdicts.decisions import Guarantee, HeldOutEvidence, decided
from selfhealing.harness.requirements.verdicts.intervals import SumOfMeans, shown
from selfhealing.harness.requirements.verdicts.margins import errors_to_allow
from selfhealing.harness.requirements.verdicts.means import Mean, mean_interval
from selfhealing.harness.requirements.verdicts.results import (
    RequirementResult,
    Status,
    Verdicts,
    looks_infeasible,
)

_LEAST_LOGIT = -8
"""Every action keeps a chance of about 1 in 3,000, so that none is lost for good."""
_NEW_VARIANCE = 0.05
"""An iteration's weight in the running variance of the costs, which so spans about twenty."""


class SafePolicyOptions(Options):
    """The defaults suit totals of reward and cost of about 0 to 1."""

    levels: dict[str, Number]
    """For each cost, the most that its total in an episode may be on average."""
    iterations: int = Field(default=800, ge=4)
    """Updates of the policy."""
    episodes: PositiveInt = 100
    """Played in each iteration."""
    learning_rate: Number = Field(default=2.0, gt=0)
    """The policy's step size."""
    entropy: Number = Field(default=0.001, ge=0)
    """A bonus that keeps the policy from jumping between routes."""
    exploration: Number = Field(default=0.3, ge=0, le=1)
    """The share of random actions in the first half, from which the critic learns other routes."""
    dual_rate: Number = Field(default=1.5, ge=0)
    """The multipliers' step size."""
    damping: Number = Field(default=20.0, ge=0)
    """As for `primal-dual`."""
    margin: Number = Field(default=0.05, ge=0, lt=1)
    """Aim this share of each level inside it, since the costs are only estimated."""
    penalty: Number | None = Field(default=None, ge=0)
    """A fixed weight for every cost, in place of learnt multipliers."""
    test_episodes: int = Field(default=10_000, ge=2)
    """Fresh episodes that decide whether the levels are met."""


@dataclass(frozen=True, eq=False, repr=False)
class TrainedPolicy(Verdicts):
    policy: Array
    """(states, actions): the chance of each action."""
    reward: Interval
    """The mean total in fresh episodes."""
    requirements: list[RequirementResult]
    """`train` is the critic's estimate from the training episodes; `held_out` from fresh ones."""
    history: pd.DataFrame
    confidence: float | None

    def __repr__(self) -> str:
        return "\n".join([f"reward: {shown(self.reward)}", *self._lines()])


def train_policy(
    env: gymnasium.Env[Any, Any],
    levels: Mapping[str, float],
    *,
    confidence: float | None = 0.95,
    seed: int = 0,
    **options: Any,
) -> TrainedPolicy:
    """The policy with the most reward whose costs, from `info["costs"]`, stay within `levels`.

    Iterates circle the solution, so the result has their mean visits over the second half. Fresh
    episodes decide whether it is `met`, with `confidence`; with None, the training episodes do.
    """
    how = parse(SafePolicyOptions, {"levels": levels, **options})
    confidence = parse(Guarantee, {"confidence": confidence}).confidence
    seen, bounds = Experience(env, list(how.levels), seed), np.array(list(how.levels.values()))
    logits, multipliers = np.zeros(seen.shape), np.full(len(bounds), how.penalty or 0.0)
    before, path, variance = seen.tries.copy(), [], np.zeros(len(bounds))
    for iteration in track(range(how.iterations), "Playing"):
        if iteration == how.iterations // 2:
            before = seen.tries.copy()
        policy = softmax(logits, 1)
        chance = how.exploration * (iteration < how.iterations // 2)
        totals = seen.play(policy + chance * (1 / seen.shape[1] - policy), how.episodes)
        variance += _NEW_VARIANCE * (totals[:, 1:].var(0) - variance)
        slack, weights = seen.judge(policy)[1:] - bounds, multipliers
        if how.penalty is None:
            error = np.sqrt(variance / how.test_episodes) * errors_to_allow(confidence)
            margin = how.margin * np.abs(bounds) + error.clip(max=np.abs(bounds) / 2)
            step = how.dual_rate * (slack + margin)
            multipliers = (multipliers + step).clip(min=0)
            weights = (multipliers + how.damping * step).clip(min=0)
        gain = seen.q[..., 0] - seen.q[..., 1:] @ weights
        logits = (logits + how.learning_rate * gain) / (1 + how.learning_rate * how.entropy)
        logits = (logits - logits.max(1, keepdims=True)).clip(min=_LEAST_LOGIT)
        path.append((slack, multipliers))
    visits = seen.tries - before + 1e-9 * policy
    policy = visits / visits.sum(1, keepdims=True)
    costs, count = seen.judge(policy, sweeps=1000)[1:], int(seen.starts.sum())
    tested = torch.tensor(seen.play(policy, how.test_episodes).T)
    fresh = [mean_interval(each) for each in tested]
    results, history = [], []
    for at, (name, level) in enumerate(how.levels.items()):
        slacks, prices = np.array(path)[:, :, at].T.tolist()
        status: Status = "looks infeasible" if looks_infeasible(slacks, prices) else "not met"
        status = "met" if costs[at] <= level else status
        own = Interval(float(costs[at]), float(costs[at]), float(costs[at]), count)
        price = float(np.mean(prices[len(prices) // 2 :]))
        results.append(
            RequirementResult(f"cost of {name}", level, own, fresh[1 + at], price, status)
        )
        steps = enumerate(zip(slacks, prices, strict=True), 1)
        history += [(number, results[-1].name, *pair) for number, pair in steps]
    table = pd.DataFrame(history, columns=["epoch", "requirement", "slack", "multiplier"])
    if confidence:
        evidence = [
            HeldOutEvidence(
                SumOfMeans([(1.0, Mean.of(own))]), level, abs(level) or 1.0, how.test_episodes
            )
            for own, level in zip(tested[1:], how.levels.values(), strict=True)
        ]
        results = [
            old if (old.status, new.status) == ("looks infeasible", "not met") else new
            for old, new in zip(results, decided(results, evidence, confidence), strict=True)
        ]
    return TrainedPolicy(policy, fresh[0], results, table, confidence)
