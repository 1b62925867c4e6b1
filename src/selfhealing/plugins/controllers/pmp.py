"""The optimal control of Equation 3.5, found for each input by Pontryagin's maximum principle.

    J(u) = Σₜ ½‖Eₜ(xₜ + uₜ) − (xₜ + uₜ)‖² + (c/2)‖uₜ‖²,   xₜ₊₁ = Fₜ(xₜ + uₜ)

The adjoint recursion is backpropagation, and ∂H/∂uₜ is −∂J/∂uₜ. So one differentiated rollout
gives every site's Hamiltonian gradient, on any model.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from selfhealing.api.control import Law, Rollout, System, real_positions
from selfhealing.api.options import Number
from selfhealing.plugins.controllers.descent import RowDescent, quasi_newton
from selfhealing.plugins.controllers.gains import Gains, Regularised


class PMP(Regularised):
    """Starts from the greedy controls, and never returns ones that cost more.

    The default solver is a per-sample L-BFGS, which takes about 20 passes. `healed.law.status` has
    each sample's costs, and whether it converged. On texts, a token's control depends on later
    tokens, even in a decoder.
    """

    solver: Literal["lbfgs", "msa", "linearised-msa"] = "lbfgs"
    """`msa` is Algorithm 1, the method of successive approximation. On a model that isn't a plain
    chain of its sites, it takes as many gradient steps on whole rollouts instead.
    `linearised-msa` runs the model once per sweep, and holds its slopes, as the author does."""
    iterations: NonNegativeInt = 8
    """Rollouts that `lbfgs` may use after the first."""
    outer: NonNegativeInt = 3
    """Sweeps of `msa`."""
    inner: PositiveInt = 10
    """Steps on each Hamiltonian per sweep of `msa`."""
    learning_rate: Number = Field(default=0.1, gt=0)
    """The step size of `msa`. A sample whose cost rises keeps its controls, and shortens it."""
    tolerance: Number = Field(default=1e-4, ge=0)
    """A sample has converged when its gradient has shrunk to this share of √(2J) at the start."""

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        return lambda projections: self.restore(projections, {})

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        return Pontryagin(projections, self)


@dataclass(frozen=True)
class Status:
    """How the solver ended, per sample."""

    converged: Tensor
    """False where it ran out of iterations first."""
    costs: Tensor
    """J after each iteration, as (iterations + 1, samples). Row 0 is the greedy cost."""


class Pontryagin(Gains):
    """Solves for each batch's controls, without a graph.

    Gradients pass through the controls as they would through the greedy ones, which the solution
    stays close to.
    """

    iterative = True

    def __init__(self, projections: Sequence[nn.Module], options: PMP) -> None:
        super().__init__(projections, [1 / (1 + options.c)] * len(projections))
        self.options = options
        self.status: Status | None = None
        """How the solver ended in the latest call."""

    def forward(self, rollout: Rollout) -> Any:
        # An attack that changes the model's operations must not change the solver's.
        with torch.inference_mode(False), torch._C.DisableTorchFunction():
            problem = Problem(self, rollout)
            solved = self._solve(problem)
            self.status = Status(solved.converged, torch.stack(solved.costs))
            controls = problem.split(solved.point)

        def apply(index: int, state: Tensor) -> Tensor:
            steered = state.detach() + controls[index]
            if not state.requires_grad:
                return steered
            greedy = self.steer(index, state)
            return steered + (greedy - greedy.detach())

        return rollout(apply)

    def _solve(self, problem: "Problem") -> RowDescent:
        """Run the solver that the options name, from the greedy controls."""
        options = self.options
        descent = RowDescent(problem.cost_and_gradient, problem.start, options.tolerance)
        if options.solver == "lbfgs":
            quasi_newton(descent, options.iterations)
            return descent
        rate = torch.full_like(descent.cost, options.learning_rate)[:, None]
        whole_rollouts = options.solver == "msa" and problem.rollout.stages is None
        iterations = options.outer * options.inner if whole_rollouts else options.outer
        for _ in range(iterations):
            if whole_rollouts:
                proposal = descent.point - rate * descent.gradient
            elif options.solver == "linearised-msa":
                proposal = problem.linearised_sweep(descent, rate, options.inner)
            else:
                proposal = problem.sweep(descent.point, rate, options.inner)[0]
            accepted = descent.offer(proposal)[:, None]
            rate = torch.where(accepted, rate, rate * descent.retreat(proposal))
        return descent


class Problem:
    """One batch's control problem, with each sample's controls as one flat row."""

    def __init__(self, law: Pontryagin, rollout: Rollout) -> None:
        self.law, self.rollout = law, rollout
        controls: list[Tensor] = []

        def greedy(index: int, state: Tensor) -> Tensor:
            steered = law.steer(index, state)
            controls.append((steered - state) * real_positions(state)[..., None])
            return steered

        with torch.no_grad():
            rollout(greedy)
        self._shapes = [control.shape for control in controls]
        self.start = torch.cat([control.flatten(1) for control in controls], 1)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Cut the flat rows into the control at each site."""
        parts = flat.split([shape[1:].numel() for shape in self._shapes], 1)
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def running_loss(self, index: int, state: Tensor, control: Tensor) -> Tensor:
        """Return each sample's term of J at one site."""
        error = self.law.projections[index](state + control) - (state + control)
        losses: Tensor = (error.square() + self.law.options.c * control.square()).sum(2) / 2
        return (losses * real_positions(state)).sum(1)

    def cost_and_gradient(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's J and its gradient, from one differentiated rollout."""
        losses = []
        with torch.enable_grad():
            flat = flat.detach().requires_grad_()
            controls = self.split(flat)

            def apply(index: int, state: Tensor) -> Tensor:
                losses.append(self.running_loss(index, state, controls[index]))
                return state + controls[index]

            self.rollout(apply)
            cost = torch.stack(losses).sum(0)
            return cost.detach(), torch.autograd.grad(cost.sum(), flat)[0]

    def states(self, flat: Tensor) -> list[Tensor]:
        """Return the state at each site, before its control."""
        controls = self.split(flat)
        states: list[Tensor] = []

        def apply(index: int, state: Tensor) -> Tensor:
            states.append(state.detach().clone())
            return state + controls[index]

        with torch.no_grad():
            self.rollout(apply)
        return states

    def linearised_sweep(self, descent: RowDescent, rate: Tensor, steps: int) -> Tensor:
        """Take steps on every Hamiltonian, with the later layers' term linear in the control."""
        states, flat, later_gradient = self.states(descent.point), descent.point, None
        for _ in range(steps):
            with torch.enable_grad():
                flat = flat.detach().requires_grad_()
                controls = self.split(flat)
                losses = map(self.running_loss, range(len(states)), states, controls)
                (local_gradient,) = torch.autograd.grad(torch.stack(list(losses)).sum(), flat)
            if later_gradient is None:  # measured at the first step, and held for the rest
                later_gradient = descent.gradient - local_gradient
            flat = flat.detach() - rate * (local_gradient + later_gradient)
        return flat

    def sweep(self, flat: Tensor, rate: Tensor, steps: int) -> tuple[Tensor, list[Tensor]]:
        """Run one outer iteration of Algorithm 1. Return the new controls and the adjoints pₜ."""
        controls, states, stages = self.split(flat), self.states(flat), self.rollout.stages or ()
        adjoints: list[Tensor] = []
        for t in reversed(range(len(controls))):
            for step in range(steps + 1):  # the last pass only gives the adjoint
                with torch.enable_grad():
                    x, u = states[t].requires_grad_(), controls[t].detach().requires_grad_()
                    hamiltonian = -self.running_loss(t, x, u).sum()
                    if adjoints:
                        hamiltonian = hamiltonian + (adjoints[0] * stages[t](x + u)).sum()
                    (gradient,) = torch.autograd.grad(hamiltonian, u if step < steps else x)
                if step < steps:
                    controls[t] = u.detach() + rate[:, :, None] * gradient
            adjoints.insert(0, gradient)
        return torch.cat([control.flatten(1) for control in controls], 1), adjoints
