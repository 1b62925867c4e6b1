"""The users of an experiment, and how many of them take part at the start."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from selfhealing._internal.tables.encoding import folded
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.table import TableRows

START_OF_LARGEST, START_OF_OTHERS = 0.6, 0.4
"""The first densities in Chen (2024), section 5.4.2."""
_HELD_BACK = 5
"""One in this many of a group's training rows is kept from the policies, at least."""


def met_and_held_out(
    rows: TableRows, groups: int, most: int, seed: int
) -> tuple[TableRows, TableRows]:
    """At most `most` rows of each group for the policies to meet, and the rest to choose one on.

    A group with a single row has it in both.
    """
    met, held = [], []
    for members in _shuffled(rows, groups, seed):
        count = min(most, len(members) - ceil(len(members) / _HELD_BACK))
        met.append(members[: max(1, count)])
        held.append(members[count:])
    return rows.take(torch.cat(met)), rows.take(torch.cat(held))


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
    """In order of group, with ids that count from 0."""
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

    def first_users(self, episodes: int, random: torch.Generator) -> Tensor:
        """(episodes, users): a fresh choice for each episode, with at least one of each group."""
        present = []
        for size, density in zip(self.sizes.tolist(), self.start.tolist(), strict=True):
            ranks = torch.stack([torch.randperm(size, generator=random) for _ in range(episodes)])
            present.append(ranks < max(1, round(density * size)))
        return torch.cat(present, 1)
