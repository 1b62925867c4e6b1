"""Causes of a shift that can be named and undone, such as swapped channels or a changed unit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from selfhealing.api.control import Site, input_grid
from selfhealing.api.options import Plugin


@dataclass(frozen=True)
class CleanInputs:
    """What is known of the clean inputs, for each channel or column. It holds no sample."""

    names: Sequence[str]
    mean: Tensor
    std: Tensor
    low: Tensor | None = None
    high: Tensor | None = None
    """The range of a picture's or a signal's values."""
    correlations: Tensor | None = None
    """Of a table's columns, unless there are very many."""
    commonest: Tensor | None = None
    """The share of a table's rows that have each column's commonest value."""


class Cause(Plugin):
    """A fault in the pipeline that feeds a model. A subclass defines `description` and `undone`.

    A monitor tries each candidate, and names the one whose inverse brings the model's states back
    to the clean ones. Inputs are (batch, channels, *grid), or (batch, columns) for a table.
    """

    is_evident: ClassVar[bool] = False
    """Whether `candidates` yields it only where the inputs prove it, so that it needs no trial."""

    @classmethod
    def candidates(cls, recent: Tensor, clean: CleanInputs) -> Iterator["Cause"]:
        """Yield the instances that may explain the `recent` inputs, the likeliest first."""
        yield cls()

    @classmethod
    def subtle(cls, example: Tensor) -> Iterator["Cause"]:
        """Yield any instances that single samples hardly show, and whose `undone` mimics them.

        A monitor learns their direction from the clean data, and so notices them sooner.
        """
        return iter(())

    @property
    def description(self) -> str:
        """What has happened to the inputs, such as "the pictures are upside down"."""
        raise NotImplementedError

    def undone(self, inputs: Tensor) -> Tensor:
        """Return the inputs as they were before the fault, each on its own, in the same shape."""
        raise NotImplementedError

    def undone_at(self, site: Site, state: Tensor) -> Tensor:
        """Apply `undone` to the state at an input site."""
        undone = self.undone(channels_first(site, state))
        return undone.flatten(2).mT if site.grid else undone[:, None]


def channels_first(site: Site, state: Tensor) -> Tensor:
    """Return the state at an input site as (batch, channels, *grid), or (batch, columns)."""
    return state.mT.unflatten(2, input_grid(site)) if site.grid else state[:, 0]
