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
    def _acts(self) -> "PID":
        if not self.kp + self.ki + self.kd:
            raise ValueError("kp, ki and kd are all 0, so nothing would be controlled")
        return self

    def signal_sites(self, sites: Sequence[Site]) -> list[int]:
        shapes = [(site.grid, site.features) for site in sites]
        return [t for t in range(1, len(sites)) if shapes[t] == shapes[t - 1] for _ in "ID"]

    def signals(self, sites: Sequence[Site], states: Sequence[Tensor]) -> list[Tensor]:
        found, later, total = [], self.signal_sites(sites), states[0]
        for t in range(1, len(states)):
            total = total + states[t] if t in later else states[t]
            found += [total, states[t] - states[t - 1]] if t in later else []
        return found

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        return lambda projections: self.restore(projections, {})

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        by_site: dict[str, list[Any]] = {}
        for projection in projections:
            if not isinstance(projection, LinearProjection):
                raise InputError("pid needs linear subspaces: use the pca or tucker embedding")
            by_site.setdefault(projection.site.name, []).append(projection)
        weight = self.kp if self.form == "exact" else 1.0
        steps, ahead = [], 0.0
        for subspaces in reversed(by_site.values()):
            alpha = self.c / (weight + ahead + self.c) if weight else 1.0
            steps.append(_Step(subspaces, self, ahead, 1 - alpha))
            ahead = (weight + ahead) * alpha
        return _PIDLaw(projections, steps[::-1])


@dataclass(frozen=True)
class _Term:
    which: int
    """0 for P, 1 for I and 2 for D."""
    gain: float
    mean: Tensor
    basis: Tensor
    kept: bool
    """Whether `basis` spans the subspace, or else its complement."""

    @classmethod
    def of(cls, which: int, gain: float, mean: Tensor, basis: Tensor) -> "_Term":
        size, rank = basis.shape
        basis, kept = exact(basis), 2 * rank <= size
        if not kept:
            basis = torch.linalg.qr(basis, mode="complete").Q[:, rank:]
        return cls(which, gain, exact(mean).reshape(-1, size), basis, kept)


class _Step(nn.Module):
    """One site's law, with everything that doesn't depend on the input folded in."""

    down: Tensor
    up: Tensor
    pull: Tensor
    offset: Tensor

    def __init__(self, subspaces: Sequence[Any], options: PID, ahead: float, gain: float) -> None:
        super().__init__()
        self.gain, self.exact, self.first = gain, options.form == "exact", len(subspaces) == 1
        gains = [options.kp + self.exact * ahead, options.ki, options.kd]
        if options.form == "averaged":  # at a first site, the sum and the change are the state
            gains = [1.0] if self.first else [each / sum(gains) for each in gains]
        terms = [
            _Term.of(which, gains[which], subspaces[which * self.exact].mean, each.basis)
            for which, each in enumerate(subspaces)
            if gains[which] or not which
        ]
        terms = [term for term in terms if term.gain] or [_idle(terms[0])]
        down = torch.cat([term.basis for term in terms], 1)
        signed = down.new_tensor([-t.gain if t.kept else t.gain for t in terms for _ in t.basis.T])
        k = options.c + sum(term.gain for term in terms if term.kept)
        if self.exact:
            up = torch.linalg.pinv(torch.diag(k / signed) + down.T @ down, hermitian=True) @ down.T
        else:
            up = gain * signed[:, None] * down.T
        self.widths = [(term.which, term.basis.shape[1]) for term in terms]
        kept = [(t, t.gain / k if self.exact else t.gain * gain) for t in terms if t.kept]
        self.shares = [(term.which, share) for term, share in kept]
        pull = sum((share * term.mean for term, share in kept), 0 * terms[0].mean)
        offset = torch.cat([term.mean @ term.basis for term in terms], 1)
        for name, each in {"down": down, "up": -up, "pull": pull, "offset": offset}.items():
            self.register_buffer(name, rounded(each, subspaces[0].basis), persistent=False)

    def forward(self, state: Tensor, total: Tensor | None, previous: Tensor | None) -> Tensor:
        def signal(values: Tensor, which: int) -> Tensor:
            past = (None, total, previous)[which] if self.exact else None
            return values if past is None else values.add(past, alpha=1 if which == 1 else -1)

        if not (self.shares or self.down.numel()):  # ONNX can't reshape the empty products
            return state
        g = state + self.pull if self.shares else state
        for which, share in self.shares:
            g = g.add(signal(state, which), alpha=-share)
        bases = self.down.split([width for _, width in self.widths], 1)
        parts = [
            signal(g if self.exact else state, which) @ basis
            for (which, _), basis in zip(self.widths, bases, strict=True)
        ]
        strayed = (torch.cat(parts, -1) - self.offset).flatten(0, 1)
        return g.flatten(0, 1).addmm(strayed, self.up).reshape(state.shape)


def _idle(term: _Term) -> _Term:
    return _Term(0, 1.0, term.mean, term.basis[:, :0], kept=False)


class _PIDLaw(Law):
    def __init__(self, projections: Sequence[nn.Module], steps: Sequence[_Step]) -> None:
        super().__init__(projections)
        self._steps, self.steps = tuple(steps), nn.ModuleList(steps)
        self.gains = tuple(step.gain for step in steps)
        self._sums = any(which == 1 for step in steps for which, _ in step.widths)

    def site_gains(self) -> list[float]:
        """Return the share of what lies off the subspace that each site removes."""
        return list(self.gains)

    def forward(self, rollout: Rollout) -> Any:
        past: list[Tensor | None] = [None, None]

        def steer(index: int, state: Tensor) -> Tensor:
            step = self._steps[index]
            if step.first:
                past[:] = None, None
            with without_autocast(state.device):
                rows = state.to(step.down.dtype).reshape(state.shape[0], -1, len(step.down))
                steered: Tensor = step(rows, *past).reshape(state.shape)
                if isinstance(projection := self.projections[index], PositionProjection):
                    steered = steered.lerp(projection.across(steered), step.gain)
            # A copy, unless tokens: an in-place activation may follow, which would rewrite it.
            kept = steered.reshape(rows.shape)
            kept = kept if rollout.tokens else kept.clone()
            past[:] = (kept if past[0] is None or not self._sums else past[0] + kept), kept
            return steered

        return rollout(steer)
