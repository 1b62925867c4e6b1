"""The corrections of a picture, applied in turn under feedback.

Before each correction c, a small policy reads the picture's errors e and sets a strength:

    x ← x + s(e) (c(x) − x),        0 ≤ s ≤ 1

The errors are measured again whenever the picture has changed, so each correction meets what the
earlier ones left.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from selfhealing._internal.registry.lookup import name_of
from selfhealing.api.correction import Correction, Corrector

_HIDDEN = 64
_LEAST_STRENGTH = 0.15
"""A weaker correction isn't worth its time, and is left out."""
_VALUES_AT_ONCE = 2**18
"""A processor corrects larger batches more slowly, since they outgrow its caches."""

Measure = Callable[[Tensor], Tensor]
"""Maps pictures from 0 to 1 to their errors."""


class Policy(nn.Sequential):
    """Maps errors to a strength, as (batch, 1). A new one never acts."""

    def __init__(self, statistics: int) -> None:
        last = nn.Linear(_HIDDEN, 1)
        super().__init__(nn.Linear(statistics, _HIDDEN), nn.SiLU(), last, nn.Sigmoid())
        nn.init.zeros_(last.weight)
        nn.init.constant_(last.bias, -2.0)
        self.requires_grad_(False)

    def strength(self, errors: Tensor) -> Tensor:
        """Return the strength that is applied, as (batch,)."""
        strength: Tensor = self(errors)[:, 0]
        return strength.where(strength > _LEAST_STRENGTH, 0)


class Correctors(nn.Module):
    """Correctors in order, and the form of the pictures that they see."""

    limits: Tensor
    """The lowest and highest value of the model's input, which the correctors see as 0 and 1."""

    def __init__(self, corrections: Sequence[Correction], channels: int, statistics: int) -> None:
        super().__init__()
        self.names = [name_of("correction", correction) for correction in corrections]
        self.correctors = nn.ModuleList(
            correction.corrector(channels, statistics) for correction in corrections
        )
        self.register_buffer("limits", torch.tensor([0.0, 1.0]))

    @property
    def all(self) -> list[Corrector]:
        return cast(list[Corrector], list(self.correctors))

    def pictures(self, state: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Return an input's state as (batch, channels, height, width) from 0 to 1."""
        low, high = self.limits[0], self.limits[1]
        return (torch.unflatten(state.mT, 2, grid) - low) / (high - low)

    def state(self, pictures: Tensor) -> Tensor:
        """Undo `pictures`."""
        low, high = self.limits[0], self.limits[1]
        return torch.addcmul(low, pictures, high - low).flatten(2).mT


class Chain(Correctors):
    """The correctors, each with its policy."""

    def __init__(self, corrections: Sequence[Correction], channels: int, statistics: int) -> None:
        super().__init__(corrections, channels, statistics)
        self.policies = nn.ModuleList(Policy(statistics) for _ in corrections)

    def forward(
        self, pictures: Tensor, errors: Tensor, rows: Tensor, measure: Measure
    ) -> tuple[Tensor, Tensor]:
        """Correct the pictures at which `rows` is true, a few at a time, which suits the caches.

        Return them, and the size of each correction's change to each.
        """

        def corrected(some: Tensor, _sizes: Tensor, their_errors: Tensor) -> Sequence[Tensor]:
            if torch.compiler.is_compiling() or not some.is_cpu:
                return self._in_turn(some, their_errors, measure)
            count = max(1, _VALUES_AT_ONCE // some[0].numel())
            parts = zip(some.split(count), their_errors.split(count), strict=True)
            results = (self._in_turn(*part, measure) for part in parts)
            return [torch.cat(values) for values in zip(*results, strict=True)]

        none = errors.new_zeros(errors.shape[0], len(self.names))
        after, sizes = on_rows(rows, corrected, (pictures, none), errors)
        return after, sizes

    def _in_turn(self, pictures: Tensor, errors: Tensor, measure: Measure) -> tuple[Tensor, Tensor]:
        sizes = []
        for index in range(len(self.names)):
            before, is_last = pictures, index == len(self.names) - 1
            pictures, errors = self.by_policy(index, pictures, errors, None if is_last else measure)
            sizes.append((pictures - before).detach().square().mean((1, 2, 3)).sqrt())
        return pictures, torch.stack(sizes, 1)

    def by_policy(
        self, index: int, pictures: Tensor, errors: Tensor, measure: Measure | None
    ) -> tuple[Tensor, Tensor]:
        """Apply one correction as its policy says. Return the pictures, and measure them again."""
        strength = cast(Policy, self.policies[index]).strength(errors)[:, None, None, None]

        def corrected(some: Tensor, their_errors: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
            proposed = self.correctors[index](some, their_errors).clamp(0, 1)
            changed = some + share * (proposed - some)
            return changed, their_errors if measure is None else measure(changed)

        acts = strength.flatten() > 0
        pictures, errors = on_rows(acts, corrected, (pictures, errors), strength)
        return pictures, errors


def on_rows(
    rows: Tensor, change: Callable[..., Sequence[Tensor]], values: Sequence[Tensor], *more: Tensor
) -> Sequence[Tensor]:
    """Return `values`, with the `rows` of each replaced by `change` of those rows and `more`'s.

    Only those rows are computed, except in a traced graph, whose shapes can't depend on them.
    """
    if torch.compiler.is_compiling():
        pairs = zip(change(*values, *more), values, strict=True)
        return [new.where(rows.view(-1, *[1] * (old.ndim - 1)), old) for new, old in pairs]
    if not rows.any():
        return values
    changed = change(*(tensor[rows] for tensor in (*values, *more)))
    return [old.index_put((rows,), new) for new, old in zip(changed, values, strict=True)]
