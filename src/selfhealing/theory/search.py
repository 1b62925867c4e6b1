"""Searching a strategy for a counter-example, reproducibly and without leaving files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pkgutil import resolve_name
from random import Random
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from hypothesis import HealthCheck, Phase, Verbosity, configuration, find, settings
from hypothesis.errors import NoSuchExample
from hypothesis.strategies import SearchStrategy

from selfhealing.api.claim import Case, ClaimComparison
from selfhealing.api.errors import brief

_PROVIDERS = "hypothesis.internal.conjecture.providers"
_KNOWN_VERSION = "6.179.0"
"""A version of Hypothesis that has the private names in `_isolated`."""
_ROUNDING = 1e-6
"""Where both sides of a bound are smaller than this, their ratio says nothing."""


@dataclass(frozen=True)
class Counterexample:
    case: Any
    violated: ClaimComparison


@dataclass
class Search:
    """What the cases tried so far have shown."""

    examples: int = 0
    comparisons: int = 0
    error: float | None = None
    """The largest error of an equality."""
    slack: float | None = None
    """The least room under a bound, as a share of it: 0 where it is attained."""
    counterexample: Counterexample | None = None
    crash: str = ""

    def note(self, seen: ClaimComparison) -> None:
        self.comparisons += 1
        if seen.relation == "=":
            self.error = max(seen.excess, self.error or 0.0)
        elif (size := max(abs(seen.measured), abs(seen.predicted))) > _ROUNDING:
            slack = -seen.excess * max(1, 1 / size)
            self.slack = slack if self.slack is None else min(slack, self.slack)


def search(
    cases: SearchStrategy[Case],
    test: Callable[[Case], Iterable[ClaimComparison]],
    examples: int,
    seed: str,
    shrink: bool = True,
) -> Search:
    """Try up to `examples` cases, and stop at the first that `test` fails on."""
    found = Search()

    def refutes(case: Case) -> bool:
        comparisons = list(test(case))
        if found.counterexample is None:
            found.examples += 1
            for each in comparisons:
                found.note(each)
        violated = next((each for each in comparisons if not each.holds), None)
        if violated is not None:  # Hypothesis replays the smallest case last
            found.counterexample = Counterexample(case, violated)
        return violated is not None

    options = settings(
        max_examples=examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    with _isolated():
        try:
            with suppress(NoSuchExample):
                find(cases, refutes, settings=options, random=Random(seed))
        except Exception as error:  # it neither confirms nor refutes, and stops no other search
            found.crash = brief(error)
    return found


@contextmanager
def _isolated() -> Iterator[None]:
    """Keep Hypothesis out of the working folder, and its draws a function of the seed alone.

    It has no public way to do the second: it mixes in literals from whichever local modules happen
    to be imported, so a claim would get other cases alone than after another claim. If the private
    names that switch this off are gone, the seed's promise can't be kept, and the search refuses.
    """
    with TemporaryDirectory() as folder, ExitStack() as stack:
        try:
            none = resolve_name(f"{_PROVIDERS}:Constants")()
            stack.enter_context(patch(f"{_PROVIDERS}._get_local_constants", lambda: none))
            stack.enter_context(patch(f"{_PROVIDERS}.CONSTANTS_CACHE", {}))
        except (ImportError, AttributeError) as error:
            raise RuntimeError(
                f"Hypothesis {version('hypothesis')} has changed, so a seed would no longer fix "
                f"the cases: install 'hypothesis=={_KNOWN_VERSION}' ({brief(error)})"
            ) from error
        home: Any = configuration.storage_directory(intent_to_write=False)
        stack.callback(configuration.set_hypothesis_home_dir, getattr(home, "path", home))
        configuration.set_hypothesis_home_dir(folder)
        yield
