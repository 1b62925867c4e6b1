"""The users of an experiment, and how many of them take part at the start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil

import torch
from torch import Tensor

from selfhealing._internal.tables.encoding import folded
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.table import TableRows

START_OF_LARGEST, START_OF_OTHERS = 0.6, 0.4
"""The first densities in Chen (2024), section 5.4.2."""
_HELD_BACK = 5
"""One in this many of a group's training rows is kept from the policies."""


def usable_and_held_out(rows: TableRows, groups: int, seed: int) -> tuple[TableRows, TableRows]:
    """The rows that policies may meet, and the rest. A group with a single row has it in both."""
    usable, held = [], []
    for members in _shuffled(rows, groups, seed):
        count = len(members) - ceil(len(members) / _HELD_BACK)
        usable.append(members[: max(1, count)])
        held.append(members[count:])
    return rows.take(torch.cat(usable)), rows.take(torch.cat(held))


def _shuffled(rows: TableRows, groups: int, seed: int) -> list[Tensor]:
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return [order[rows.groups[order] == group] for group in range(groups)]


def group_number(name: str, groups: tuple[str, ...]) -> int:
    """The position of the group that the user means by `name`."""
    for number, group in enumerate(groups):
        if folded(group) == folded(name):
            return number
    raise unknown("group", name, groups)


@dataclass(frozen=True)
class Population:
    users: TableRows
    """In order of group."""
    groups: tuple[str, ...]
    start: Tensor
    """Each group's density at step 0."""

    @classmethod
    def drawn(
        cls,
        rows: TableRows,
        groups: tuple[str, ...],
        most: int,
        start: Mapping[str, float],
        seed: int,
    ) -> "Population":
        """A seeded random choice of at most `most` rows from each group."""
        members = [each[:most] for each in _shuffled(rows, len(groups), seed)]
        chosen = rows.take(torch.cat(members))
        densities = torch.tensor([START_OF_LARGEST] + [START_OF_OTHERS] * (len(groups) - 1))
        for name, density in start.items():
            if not 0 < density <= 1:
                raise InputError(f"start: {name} must be above 0 and at most 1, not {density:g}")
            densities[group_number(name, groups)] = density
        users = TableRows(chosen.features, chosen.labels, chosen.groups, torch.arange(len(chosen)))
        return cls(users, groups, densities)

    @property
    def sizes(self) -> Tensor:
        return self.users.groups.bincount(minlength=len(self.groups))

    def resampled(self, sizes: Tensor, random: torch.Generator) -> "Population":
        """Draw `sizes` users of each group from these, with replacement."""
        pairs = zip(self.sizes.tolist(), sizes.tolist(), strict=True)
        return self._at([torch.randint(have, (n,), generator=random) for have, n in pairs])

    def part(self, number: int, sizes: Tensor) -> "Population":
        """Give each group's users in turn, `sizes` at a time. After the last come the first."""
        pairs = zip(self.sizes.tolist(), sizes.tolist(), strict=True)
        return self._at([(number * n + torch.arange(n)) % have for have, n in pairs])

    def _at(self, places: Sequence[Tensor]) -> "Population":
        firsts = self.sizes.cumsum(0) - self.sizes
        rows = torch.cat([first + own for first, own in zip(firsts, places, strict=True)])
        return replace(self, users=self.users.take(rows))

    def first_users(self, episodes: int, random: torch.Generator) -> Tensor:
        """(episodes, users): a fresh choice for each episode, with at least one of each group."""
        present = []
        for size, density in zip(self.sizes.tolist(), self.start.tolist(), strict=True):
            ranks = torch.stack([torch.randperm(size, generator=random) for _ in range(episodes)])
            present.append(ranks < max(1, round(density * size)))
        return torch.cat(present, 1)
