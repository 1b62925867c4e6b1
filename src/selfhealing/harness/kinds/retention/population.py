"""The users of an experiment, and how many of them take part at the start."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from selfhealing._tables.encoding import folded
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.table import TableRows

START_OF_LARGEST, START_OF_OTHERS = 0.6, 0.4
"""The first densities in Chen (2024), section 5.4.2."""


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
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        members = [order[rows.groups[order] == group][:most] for group in range(len(groups))]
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
