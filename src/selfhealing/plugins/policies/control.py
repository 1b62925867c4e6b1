"""Optimal control of the densities by successive approximation (Chen, 2024, Algorithm 3)."""

from functools import partial

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from selfhealing.api.classifier import Classifier
from selfhealing.api.options import Number, Plugin
from selfhealing.api.retention import Plan, Simulator, density_loss, floored
from selfhealing.plugins.policies.episodes import (
    Episodes,
    divergence,
    first_model,
    interpolation,
    play,
    rounds_of,
)
from selfhealing.plugins.policies.solver import minimise, random_search
from selfhealing.plugins.policies.surrogate import DensityModel, Risks

_FIRST_SHARPNESS = 4.0
_CAUTION = 4.0


def adjoints(retention: Tensor, marginal: Tensor, running: float) -> Tensor:
    """p_1 … p_T of Equation 5.6, for the objective Ψ(λ_T) + running·Σ Ψ(λ_t) over 0 < t < T.

    Row t of `retention` is the diagonal of ∂f/∂λ at step t, and of `marginal`, ∇Ψ(λ_{t+1}).
    """
    found = marginal.double().clone()
    for step in reversed(range(len(found) - 1)):
        found[step] = running * marginal[step] + retention[step + 1] * found[step + 1]
    return found


class OptimalControl(Plugin):
    """Each round plays the models, fits the surrogate f to what happened, passes the adjoint p
    backwards, and maximises p·f(λ_t, θ_t) − trust·KL(θ_t^old ‖ θ_t) at every step.

    The states λ_t are the measured ones. An update that does worse in the simulator is taken
    back and tried again with a heavier KL term, since the surrogate alone guarantees nothing.
    """

    rounds: PositiveInt = 10
    """Outer iterations. The budget's episodes are divided among them."""
    iterations: PositiveInt = 8
    """L-BFGS iterations on the Hamiltonians in each round."""
    generations: NonNegativeInt = 10
    """Of the random search on the last Hamiltonian, which proposes where L-BFGS starts."""
    knots: PositiveInt = 2
    """Free models, evenly spaced in time and interpolated. The paper has one for each step."""
    trust: Number = Field(default=1e-4, ge=0)
    """The weight of the KL term, against a Hamiltonian scaled to unit slope in κ."""
    running: Number = Field(default=0.1, ge=0)
    """The weight of each earlier step's loss beside the terminal loss. The paper's is 0."""
    sharpness: Number = Field(default=300.0, gt=0)
    """How closely the last round's smooth loss follows the error rate. The first round has 4."""
    radius: Number = Field(default=0.01, ge=0)
    """A multiple of the paper's χ² radius, (1/λ − 1)²."""

    def fit(self, simulator: Simulator, classifier: Classifier) -> Plan:
        weights = first_model(simulator, classifier).repeat(simulator.horizon, 1)
        rounds = rounds_of(simulator, self.rounds)
        schedule = np.geomspace(self.sharpness, _FIRST_SHARPNESS, len(rounds))[::-1].tolist()
        record, trust = float("inf"), self.trust
        for number, (episodes, sharpness) in enumerate(zip(rounds, schedule, strict=True), 1):
            tried = play(simulator, classifier, weights, episodes, explore=False)
            loss, noise = self._measured(tried, simulator.sizes)
            if loss <= record + noise:
                kept, played, record, trust = weights, tried, min(loss, record), self.trust
            else:
                trust *= _CAUTION
            risks = Risks.of(played.users, len(simulator.sizes), classifier, sharpness, self.radius)
            states = floored(played.densities.mean(1), simulator.sizes)
            surrogate = DensityModel.fit(played, risks(risks.policy(kept), states[:-1]), simulator)
            if number < len(rounds):  # nothing is returned that the simulator hasn't seen
                weights = self._improved(kept, states, risks, surrogate, simulator.influx, trust)
        forecast = [states[0]]
        for policy, influx in zip(risks.policy(kept), simulator.influx, strict=True):
            forecast.append(surrogate(forecast[-1], risks(policy, forecast[-1]), influx))
        return Plan(kept, torch.stack(forecast))

    def _measured(self, played: Episodes, sizes: Tensor) -> tuple[float, float]:
        """The objective as a weighted mean of losses, and a binomial guess at its noise."""
        losses = density_loss(played.densities[1:], sizes).mean(1)
        mean = (losses[-1] + self.running * losses[:-1].sum()) / (
            1 + self.running * len(losses[1:])
        )
        ends = floored(played.densities[-1], sizes)
        return float(mean), float(((1 - ends) / (ends * sizes)).sum().sqrt() / ends.numel())

    def _improved(
        self,
        weights: Tensor,
        states: Tensor,
        risks: Risks,
        surrogate: DensityModel,
        influx: Tensor,
        trust: float,
    ) -> Tensor:
        old = risks.policy(weights)
        densities = states[:-1].double().requires_grad_()
        risk = risks(old, densities)
        following = surrogate(densities, risk, influx)
        retention, effect = torch.autograd.grad(following.sum(), (densities, risk))
        # A slope beyond 0..1 is an artefact of κ's radius: no group gains from losing users.
        adjoint = adjoints(retention.clamp(1e-3, 1), 1 / states[1:], self.running)
        # The maximiser of p·f ignores the size of p, which fades with distance from the end.
        adjoint = adjoint / (adjoint * effect).abs().sum(1, keepdim=True).clamp(min=1e-300)

        blend, before = interpolation(self.knots, len(weights)), following.detach()

        def costs(models: Tensor, at: slice) -> Tensor:
            """−H at some steps, less its value for the old models' densities."""
            new = risks.policy(models)
            reached = surrogate(states[:-1][at], risks(new, states[:-1][at]).double(), influx[at])
            gain = (adjoint[at] * (reached - before[at])).sum(-1)
            return trust * divergence(old[at], new).mean(-1) - gain

        def total(change: Tensor) -> Tensor:
            return costs(weights + blend @ change, slice(None)).sum()

        # Equation 5.7 asks for a global maximum, and error rates have many local ones.
        last = random_search(partial(costs, at=slice(-1, None)), weights[-1], self.generations)
        leap = (last - weights[-1]).repeat(blend.shape[1], 1)
        return weights + blend @ minimise(total, min(0 * leap, leap, key=total), self.iterations)
