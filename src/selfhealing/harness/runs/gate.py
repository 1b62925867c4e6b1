"""The gate for continuous integration: `--require` and `--against`, judged on a finished run.

A bound without a name exempts baseline rows if there are others, and fails for a defence that is
significantly worse than none.

`--against` tests `clean`, `robust` and any certified, probabilistic or worst-case share. It allows
for the number of tests, so chance fails at most 5% of runs. Other data or threats give exit status
2. Retention's losses, requirements' held-out figures, and measures such as mean average precision
get Welch's test, unpaired.

Whatever the approved run covers and this one doesn't fails the gate: a row, a figure, a sample, an
attack, or a lower `effort`. So keep `seed` fixed if you use `samples`, and give a changed defence
the approved one's `name` or `label`. Likewise `class=*` fails if one of the model's classes has no
test sample.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from selfhealing.api.errors import InputError
from selfhealing.harness.runs.compare import compare, most_telling
from selfhealing.harness.runs.coverage import uncovered
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import kind_named
from selfhealing.harness.runs.ledger import GATE
from selfhealing.harness.runs.pairing import rows_of
from selfhealing.harness.runs.require import Bound

_MOST_REASONS = 5


@dataclass(frozen=True)
class Gate:
    bounds: Sequence[Bound] = ()
    against: StoredRun | None = None

    def check(self, kind: str, folder: Path) -> None:
        """Refuse what can be known before the work."""
        if self.against is None:
            return
        if self.against.folder.resolve() == folder.resolve():
            raise InputError(
                f"this run would replace {folder}, its --against: choose another --out"
            )
        if (other := self.against.results["kind"]) != kind:
            raise InputError(f"--against names a {other} run, and this is a {kind} run")
        rows_of(self.against)

    def outcome(self, run: StoredRun) -> dict[str, Any]:
        """What results.json gains. A gate that can't be applied has `error`, and hasn't passed."""
        rows, checks = list(map(kind_named(run.results["kind"]).describe, run.results["rows"])), []
        try:
            for bound in self.bounds:
                passed, reasons = bound.judged(rows)
                checks.append({"check": bound.text, "passed": passed, "reasons": reasons})
            if self.against:
                doubted = [
                    f"{r.title}: the evaluation isn't trusted." for r in rows if not r.trusted
                ]
                checks.append(_against(self.against, run, doubted))
        except InputError as error:
            return {GATE: {"passed": False, "checks": checks, "error": str(error)}}
        passed = all(each["passed"] for each in checks)
        return {GATE: {"passed": passed, "checks": checks}} if checks else {}


def _against(earlier: StoredRun, run: StoredRun, doubted: list[str]) -> dict[str, Any]:
    """Each of the two families of tests is two-sided at 5%, so chance fails at most 5% of runs."""
    try:
        changes, notes = compare(earlier, run, subsets=True)
    except InputError as error:
        raise InputError(f"cannot compare with {earlier.name}: {error}") from None
    worse = [each for each in changes if each.significant and each.sign < 0]
    reasons = [*doubted, *uncovered(earlier, run), *most_telling(worse, len(worse))]
    nearest = min(
        changes, key=lambda each: (each.of_class is not None, each.sign * (2 - each.p_value))
    )
    fine = f"No figure is significantly worse. The nearest is {nearest}"
    check = f"no worse than {earlier.name}"
    return {"check": check, "passed": not reasons, "reasons": [*(reasons or [fine]), *notes]}


def gate_lines(results: Mapping[str, Any]) -> list[str]:
    """The outcome and its reasons, for the top of a report."""
    if not (gate := results.get(GATE)):
        return []
    lines = [f"The gate {'passed' if gate['passed'] else 'failed'}."]
    lines += [f"It couldn't be applied: {gate['error']}."] if "error" in gate else []
    for check in sorted(gate["checks"], key=lambda each: each["passed"]):
        reasons, rest = check["reasons"][:_MOST_REASONS], len(check["reasons"]) - _MOST_REASONS
        reasons += [f"results.json has {rest} more."] * (rest > 0)
        lines.append(
            f"{'Met' if check['passed'] else 'Not met'}: {check['check']}. {' '.join(reasons)}"
        )
    return lines
