"""Giving a claim its status."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from selfhealing._internal.registry.lookup import build, installed
from selfhealing.api.claim import Check, Claim, ClaimComparison, Misprint
from selfhealing.api.errors import brief
from selfhealing.theory.search import Counterexample, Search, search

REFUTING = 2000
"""The fewest cases allowed for refuting a false statement, however few test the true ones."""


@dataclass(frozen=True)
class StatementResult:
    """The search of one statement. All but a `check` must end in a counter-example."""

    role: Literal["check", "wrong", "printed"]
    says: str
    found: Search
    correction: str = ""

    @property
    def problem(self) -> str:
        """Why this fails its claim, if it does."""
        refuted = self.found.counterexample is not None
        if self.found.crash:
            return f"crashed with {self.found.crash}"
        if self.role != "check":
            return "" if refuted else f"should be false, but held on {self.found.examples} cases"
        if not self.found.comparisons:
            return "compared nothing"
        return "is false" if refuted else ""


@dataclass
class Outcome:
    """All that was learnt about a claim."""

    id: str
    summary: str
    source: str = ""
    findings: list[StatementResult] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """What is wrong with the claim's own definition."""
    claim: Claim | None = None

    @property
    def problems(self) -> list[str]:
        return self.faults + [f"“{f.says}” {f.problem}" for f in self.findings if f.problem]

    @property
    def status(self) -> str:
        if self.problems:
            return "fails"
        return "holds-corrected" if self.of("printed") else "holds"

    @property
    def examples(self) -> int:
        return sum(each.found.examples for each in self.of("check"))

    @property
    def error(self) -> float | None:
        return max((e for f in self.of("check") if (e := f.found.error) is not None), default=None)

    @property
    def slack(self) -> float | None:
        return min((s for f in self.of("check") if (s := f.found.slack) is not None), default=None)

    @property
    def shown(self) -> list[tuple[StatementResult, Counterexample]]:
        """The counter-examples that a reader needs: those to checks and to the printed text."""
        pairs = [(f, f.found.counterexample) for f in self.findings if f.role != "wrong"]
        return [(finding, example) for finding, example in pairs if example is not None]

    def of(self, role: str) -> list[StatementResult]:
        return [each for each in self.findings if each.role == role]


def verify(name: str, examples: int, seed: int) -> Outcome:
    """Test the registered claim `name` on up to `examples` cases for each of its checks."""
    ref = installed().find("claim", name).ref
    return _tested(
        Outcome(ref.name, ref.summary), lambda: build("claim", name, Claim), examples, seed
    )


def verify_part(kind: str, name: str, claim: Claim, examples: int, seed: int) -> Outcome:
    """Test `claim`, which is about the controller or the embedding `name`."""
    outcome = Outcome(f"{kind} {name}", f"What the theory needs of any {kind}")
    return _tested(outcome, lambda: claim, examples, seed)


def _tested(outcome: Outcome, built: Callable[[], Claim], examples: int, seed: int) -> Outcome:
    try:
        outcome.claim = claim = built()
        outcome.source, parts = claim.source, list(claim.checks())
    except Exception as error:  # a broken claim stops no other
        outcome.faults.append(brief(error))
        return outcome
    if not any(isinstance(part, Check) for part in parts):
        outcome.faults.append("it has no check")
    for part in parts:
        if isinstance(part, Check) and not part.wrong:
            outcome.faults.append(f"“{part.says}” has no wrong variant")
        outcome.findings += _findings(part, examples, f"{seed} {outcome.id} {part.says}")
    return outcome


def _findings(
    part: Check[Any] | Misprint[Any], examples: int, seed: str
) -> Iterable[StatementResult]:
    def refute(test: Callable[[Any], Iterable[ClaimComparison]], shrink: bool) -> Search:
        return search(part.cases, test, max(examples, REFUTING), seed, shrink)

    if isinstance(part, Misprint):
        yield StatementResult("printed", part.says, refute(part.test, shrink=True), part.correction)
        return
    yield StatementResult("check", part.says, search(part.cases, part.test, examples, seed))
    for name, variant in part.wrong.items():
        yield StatementResult("wrong", name, refute(variant, shrink=False))
