"""PID control (Equation 4.3): a state, its running sum and its change each keep to a subspace.

With past sum s and previous state p, the controlled state y minimises

    Kp‖Qᴾ(y − μᴾ)‖² + Ki‖Qᴵ(y + s − μᴵ)‖² + Kd‖Qᴰ(y − p − μᴰ)‖² + c‖y − x‖²

where Kp is raised by the cost to go, λₜ₊₁. Each Q is NNᵀ or I − VVᵀ, whichever basis is thinner.
With those bases stacked in U and their signed gains in D, Woodbury's identity leaves one
projection down and one up:

    y = g − U(kD⁻¹ + UᵀU)⁻¹ stackⱼ(Uⱼᵀ(g + shiftⱼ − μⱼ))

Here k is c plus the gains of the V terms, and g is the minimiser without U.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from selfhealing._internal.torch.precision import exact, rounded, without_autocast
from selfhealing.api.control import Law, LinearProjection, PositionProjection, Rollout, Site, System
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.plugins.controllers.gains import Regularised

_P, _I, _D = range(3)
"""The kinds of term, in the order of a site's subspaces."""


class PID(Regularised):
    """The history runs over consecutive sites of one shape. The first of them has only P."""

    kp: Number = Field(default=0.5, ge=0)
    """The gain on the state."""
    ki: Number = Field(default=0.0, ge=0)
    """The gain on the sum of the states so far."""
    kd: Number = Field(default=0.5, ge=0)
    """The gain on the difference from the previous state."""
    form: Literal["exact", "printed", "averaged"] = "exact"
    """`printed` is Proposition 4.2.2, which drops the history: u = −(1 − αₜ) Σ KⱼQⱼ(x − μᴾ).
    `averaged` scales each site's gains in that to sum to 1, as the author's code does."""

    @model_validator(mode="after")
    def _check_some_gain(self) -> "PID":
        if not self.kp + self.ki + self.kd:
            raise ValueError("kp, ki and kd are all 0, so nothing would be controlled")
        return self

    def signal_sites(self, sites: Sequence[Site]) -> list[int]:
        """Return each site that has a history twice: for its sum, and for its change."""
        shapes = [(site.grid, site.features) for site in sites]
        with_history = [t for t in range(1, len(sites)) if shapes[t] == shapes[t - 1]]
        return [t for t in with_history for _ in (_I, _D)]

    def signals(self, sites: Sequence[Site], states: Sequence[Tensor]) -> list[Tensor]:
        """Return the running sum and the change of the state, at each site that has a history."""
        with_history = self.signal_sites(sites)
        signals, total = [], states[0]
        for t in range(1, len(states)):
            if t in with_history:
                total = total + states[t]
                signals += [total, states[t] - states[t - 1]]
            else:
                total = states[t]
        return signals

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        return lambda projections: self.restore(projections, {})

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        by_site: dict[str, list[Any]] = {}
        for projection in projections:
            if not isinstance(projection, LinearProjection):
                raise InputError("pid needs linear subspaces: use the pca or tucker embedding")
            by_site.setdefault(projection.site.name, []).append(projection)
        weight = self.kp if self.form == "exact" else 1.0
        steps, cost_to_go = [], 0.0
        for subspaces in reversed(by_site.values()):
            alpha = self.c / (weight + cost_to_go + self.c) if weight else 1.0
            steps.append(_Step(subspaces, self, cost_to_go, 1 - alpha))
            cost_to_go = (weight + cost_to_go) * alpha
        return _PIDLaw(projections, steps[::-1])


@dataclass(frozen=True)
class _Term:
    """One of the three squared distances that a site's control minimises."""

    kind: int
    """`_P`, `_I` or `_D`."""
    gain: float
    mean: Tensor
    basis: Tensor
    spans_subspace: bool
    """Whether `basis` spans the subspace, or else its complement."""

    @property
    def signed_gain(self) -> float:
        return -self.gain if self.spans_subspace else self.gain

    @classmethod
    def of(cls, kind: int, gain: float, mean: Tensor, basis: Tensor) -> "_Term":
        """Build the term with the thinner of `basis` and its orthogonal complement."""
        size, rank = basis.shape
        basis = exact(basis)
        spans_subspace = 2 * rank <= size
        if not spans_subspace:
            basis = torch.linalg.qr(basis, mode="complete").Q[:, rank:]
        return cls(kind, gain, exact(mean).reshape(-1, size), basis, spans_subspace)


class _Step(nn.Module):
    """One site's law, with everything that doesn't depend on the input folded in."""

    down: Tensor
    up: Tensor
    pull: Tensor
    offset: Tensor

    def __init__(
        self, subspaces: Sequence[Any], options: PID, cost_to_go: float, gain: float
    ) -> None:
        super().__init__()
        self.gain = gain
        self.exact = options.form == "exact"
        self.first = len(subspaces) == 1
        """Whether the site begins a history, and so has only P."""
        terms = self._terms(subspaces, options, cost_to_go)
        spanning = [term for term in terms if term.spans_subspace]

        # In the module's formula, `down` is U and `signed_gains` is the diagonal of D.
        down = torch.cat([term.basis for term in terms], 1)
        signed_gains = down.new_tensor(
            [term.signed_gain for term in terms for _ in range(term.basis.shape[1])]
        )
        k = options.c + sum(term.gain for term in spanning)
        if self.exact:
            inner = torch.diag(k / signed_gains) + down.T @ down
            up = torch.linalg.pinv(inner, hermitian=True) @ down.T
            shares = [term.gain / k for term in spanning]
        else:
            up = gain * signed_gains[:, None] * down.T
            shares = [term.gain * gain for term in spanning]

        self.widths = [(term.kind, term.basis.shape[1]) for term in terms]
        self.shares = []
        pull = 0 * terms[0].mean
        for term, share in zip(spanning, shares, strict=True):
            self.shares.append((term.kind, share))
            pull = pull + share * term.mean
        offset = torch.cat([term.mean @ term.basis for term in terms], 1)
        for name, tensor in {"down": down, "up": -up, "pull": pull, "offset": offset}.items():
            self.register_buffer(name, rounded(tensor, subspaces[0].basis), persistent=False)

    def _terms(self, subspaces: Sequence[Any], options: PID, cost_to_go: float) -> list[_Term]:
        """Return the terms whose gain isn't 0, or else one term that does nothing."""
        kp = options.kp + cost_to_go if self.exact else options.kp
        gains = [kp, options.ki, options.kd]
        if options.form == "averaged":  # at a first site, the sum and the change are the state
            gains = [1.0] if self.first else [gain / sum(gains) for gain in gains]
        terms = []
        for kind, subspace in enumerate(subspaces):
            if gains[kind] or kind == _P:
                mean = subspace.mean if self.exact else subspaces[_P].mean
                terms.append(_Term.of(kind, gains[kind], mean, subspace.basis))
        return [term for term in terms if term.gain] or [_idle(terms[_P])]

    def forward(self, state: Tensor, total: Tensor | None, previous: Tensor | None) -> Tensor:
        def signal(values: Tensor, kind: int) -> Tensor:
            """Return the state, its running sum or its change, as the term's kind asks."""
            if self.exact and kind == _I and total is not None:
                return values + total
            if self.exact and kind == _D and previous is not None:
                return values - previous
            return values

        if not (self.shares or self.down.numel()):  # ONNX can't reshape the empty products
            return state
        g = state + self.pull if self.shares else state
        for kind, share in self.shares:
            g = g.add(signal(state, kind), alpha=-share)
        bases = self.down.split([width for _, width in self.widths], 1)
        parts = [
            signal(g if self.exact else state, kind) @ basis
            for (kind, _), basis in zip(self.widths, bases, strict=True)
        ]
        errors = (torch.cat(parts, -1) - self.offset).flatten(0, 1)
        return g.flatten(0, 1).addmm(errors, self.up).reshape(state.shape)


def _idle(term: _Term) -> _Term:
    """Return a term of the same size with an empty basis, which changes no state."""
    return _Term(_P, 1.0, term.mean, term.basis[:, :0], spans_subspace=False)


class _PIDLaw(Law):
    def __init__(self, projections: Sequence[nn.Module], steps: Sequence[_Step]) -> None:
        super().__init__(projections)
        self._steps, self.steps = tuple(steps), nn.ModuleList(steps)
        self.gains = tuple(step.gain for step in steps)
        self._has_integral = any(kind == _I for step in steps for kind, _ in step.widths)

    def site_gains(self) -> list[float]:
        """Return the share of what lies off the subspace that each site removes."""
        return list(self.gains)

    def forward(self, rollout: Rollout) -> Any:
        total: Tensor | None = None
        previous: Tensor | None = None

        def steer(index: int, state: Tensor) -> Tensor:
            nonlocal total, previous
            step, projection = self._steps[index], self.projections[index]
            if step.first:
                total = previous = None
            with without_autocast(state.device):
                rows = state.to(step.down.dtype).reshape(state.shape[0], -1, len(step.down))
                steered: Tensor = step(rows, total, previous).reshape(state.shape)
                if isinstance(projection, PositionProjection):
                    steered = steered.lerp(projection.across(steered), step.gain)
            previous = steered.reshape(rows.shape)
            if not rollout.tokens:  # an in-place activation may follow, which would rewrite it
                previous = previous.clone()
            total = total + previous if self._has_integral and total is not None else previous
            return steered

        return rollout(steer)
