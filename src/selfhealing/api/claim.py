"""Claims: statements that `selfhealing verify` tries to refute on generated cases."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar, runtime_checkable

import numpy as np
from hypothesis.strategies import SearchStrategy
from numpy.typing import ArrayLike

Case = TypeVar("Case")
"""Anything a strategy draws. A dataclass or mapping of numbers and arrays prints best."""


@dataclass(frozen=True)
class ClaimComparison:
    """A measured number beside what a statement predicts for it."""

    what: str
    measured: float
    relation: Literal["=", "≤"]
    predicted: float
    tolerance: float

    @property
    def excess(self) -> float:
        """How far the relation is missed: absolute up to size 1, and relative beyond."""
        return float(_excess(self.measured, self.relation, self.predicted))

    @property
    def holds(self) -> bool:
        """NaN never holds."""
        return self.excess <= self.tolerance


def equal(
    what: str, measured: ArrayLike, predicted: ArrayLike, tolerance: float = 1e-9
) -> ClaimComparison:
    """`measured` = `predicted`. Of arrays, the worst entry is kept."""
    return _worst(what, measured, "=", predicted, tolerance)


def at_most(
    what: str, measured: ArrayLike, bound: ArrayLike, tolerance: float = 1e-9
) -> ClaimComparison:
    """`measured` ≤ `bound`. Of arrays, the worst entry is kept."""
    return _worst(what, measured, "≤", bound, tolerance)


def _excess(measured: Any, relation: str, predicted: Any) -> Any:
    with np.errstate(invalid="ignore"):
        size = np.maximum(1, np.maximum(np.abs(measured), np.abs(predicted)))
        gap = np.subtract(measured, predicted)
        gap = np.where(np.isinf(gap), np.sign(gap), gap / size)
    return np.abs(gap) if relation == "=" else gap


def _worst(
    what: str, left: ArrayLike, relation: Literal["=", "≤"], right: ArrayLike, tolerance: float
) -> ClaimComparison:
    measured, predicted = np.broadcast_arrays(np.asarray(left, float), np.asarray(right, float))
    if not measured.size:
        return ClaimComparison(what, 0.0, relation, 0.0, tolerance)
    at = np.argmax(_excess(measured, relation, predicted))  # NaN counts as the largest
    return ClaimComparison(
        what, float(measured.flat[at]), relation, float(predicted.flat[at]), tolerance
    )


@dataclass(frozen=True)
class Check(Generic[Case]):
    """A statement that must hold on every case."""

    says: str
    cases: SearchStrategy[Case]
    """Generates the statement's assumptions. All randomness must come from here."""
    test: Callable[[Case], Iterable[ClaimComparison]]
    wrong: Mapping[str, Callable[[Case], Iterable[ClaimComparison]]]
    """Deliberately false variants by name, at least one. The same cases must refute each."""


@dataclass(frozen=True)
class Misprint(Generic[Case]):
    """A statement as its source prints it, for which a counter-example must be found."""

    says: str
    cases: SearchStrategy[Case]
    test: Callable[[Case], Iterable[ClaimComparison]]
    correction: str
    """The change that makes it true, which a `Check` of the same claim tests."""


Comparisons = Iterator[ClaimComparison]
"""What a test yields."""

Checks = Iterator[Check[Any] | Misprint[Any]]
"""What a claim yields."""


@runtime_checkable
class Claim(Protocol):
    """A theorem. Its id and one-line summary are those of its `Ref`."""

    @property
    def source(self) -> str:
        """Where it is printed, such as "Theorem 3.4.1"."""

    def checks(self) -> Iterable[Check[Any] | Misprint[Any]]:
        """At least one `Check`, and a `Misprint` for each way that the printed text is false."""


@dataclass(frozen=True)
class Curve:
    """Predictions, drawn as a line, and measurements, drawn as dots."""

    label: str
    x: Sequence[float]
    predicted: Sequence[float]
    measured: Sequence[float] | None = None
    """None for a bound, which is drawn dashed."""


@dataclass(frozen=True)
class Plot:
    caption: str
    x_label: str
    y_label: str
    curves: Sequence[Curve]
    log: Literal["", "y", "xy"] = ""
    """The axes that are logarithmic."""


@runtime_checkable
class Illustrated(Protocol):
    """A claim that also draws on the page that `verify --out` writes."""

    def plots(self, seed: int) -> Iterable[Plot]:
        """Predicted against measured values."""
