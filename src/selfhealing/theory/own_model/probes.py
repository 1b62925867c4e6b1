"""The passes that follow a perturbation through a healed model, and test each assumption."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from selfhealing._internal.tracking.passes import run_to_last_site
from selfhealing.api.control import Steer, leave_alone
from selfhealing.api.tensors import as_arguments
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.rollout import bind

Projection = Callable[[Tensor], Tensor]


def uncontrolled(
    healed: Healed, inputs: Any, steer: Steer = leave_alone, sites: int | None = None
) -> list[Tensor]:
    """Return the state that arrives at each site, with `steer` in the controller's place.

    The pass ends after so many `sites`, or else at the last.
    """
    arriving = []

    def watch(index: int, state: Tensor) -> Tensor:
        arriving.append(state.clone())
        return steer(index, state).clone()

    rollout = bind(healed.model, healed.sites, *as_arguments(inputs.clone()))
    run_to_last_site(rollout, watch, sites or len(healed.sites))
    return arriving


def _controlled(healed: Healed, inputs: Any) -> list[tuple[Tensor, Tensor]]:
    """Return each site's state before and after its control."""
    seen = {}

    def watch(index: int, state: Tensor, steered: Tensor) -> Tensor:
        seen[index] = state.clone(), steered.clone()
        return steered

    healed.altered(inputs.clone(), watch)
    return [*seen.values()]


def sums(
    healed: Healed, projections: Sequence[Projection], clean: Any, perturbed: Any
) -> pd.DataFrame:
    """Return a row for each site, of inner products that are summed over one batch."""
    return pd.DataFrame(_by_site(healed, projections, clean, perturbed))


def _by_site(
    healed: Healed, projections: Sequence[Projection], clean: Any, perturbed: Any
) -> Iterator[dict[str, float]]:
    states, drifted = uncontrolled(healed, clean), uncontrolled(healed, perturbed)

    def off(site: int, error: Tensor) -> Tensor:
        """The part of an error that lies off the embedding."""
        return error - (projections[site](states[site] + error) - nearest[site]).to(error.dtype)

    def carried(error: Tensor) -> list[Tensor]:
        """What the layers make of an error at the first site."""
        moved = uncontrolled(healed, clean, lambda site, x: x + error if site == 0 else x)
        return [
            error,
            *(after - before for after, before in zip(moved[1:], states[1:], strict=True)),
        ]

    def bypassing(site: int) -> Tensor:
        """The error that reaches a site although the one before it is made clean."""
        restored = uncontrolled(
            healed, perturbed, lambda t, x: states[t] if t == site - 1 else x, site + 1
        )
        return restored[site] - states[site]

    nearest = [project(state) for project, state in zip(projections, states, strict=True)]
    first = drifted[0] - states[0]
    first_off = off(0, first)
    across, along, half = map(carried, (first_off, first - first_off, first_off / 2))
    for site, (arriving, leaving) in enumerate(_controlled(healed, perturbed)):
        state, error = states[site], drifted[site] - states[site]
        control, strayed = leaving - arriving, arriving - projections[site](arriving)
        pairs = [(across, across), (along, along), (across, along)]
        stretches = (_dots(a[site], b[site]) - _dots(a[0], b[0]) for a, b in pairs)
        values = {
            "uncontrolled": _dots(error),
            "measured": _dots(leaving - state),
            "off": _dots(off(site, error)),
            "across": _dots(across[site]),
            "along": _dots(along[site]),
            "mixed": _dots(across[site], along[site]),
            "control": _dots(control),
            "strayed": _dots(strayed),
            "pull": -_dots(control, strayed),
            "bend": _dots(error - across[site] - along[site])
            + _dots(across[site] - 2 * half[site]),
            "stretch": sum(stretch.abs() for stretch in stretches),
            "leak": _dots(off(site, along[site])) + _dots(across[site] - off(site, across[site])),
            "clean_off": _dots(state - nearest[site]),
            "bypass": _dots(bypassing(site)) if site else torch.zeros(()),
        }
        yield {name: float(torch.as_tensor(value).sum()) for name, value in values.items()}


def _dots(first: Tensor, second: Tensor | None = None) -> Tensor:
    """Return each sample's inner product of two states, or its squared norm of one."""
    second = first if second is None else second
    return (first.cpu().double() * second.cpu().double()).flatten(1).sum(1)
