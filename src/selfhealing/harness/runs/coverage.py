"""What an approved run measured and a later one didn't. A fall could hide in any of it."""

from collections.abc import Iterator

from selfhealing.harness.core.wording import listed
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import kind_named
from selfhealing.harness.runs.pairing import Row, portable, rows_of, same_values

_EFFORTS = ("quick", "standard", "thorough")


def uncovered(approved: StoredRun, run: StoredRun) -> list[str]:
    """Give a sentence for each row, figure, sample or attack of `approved` that `run` lacks."""
    rows, reasons = {_key(row): row for row in rows_of(run)}, list[str]()
    for old in rows_of(approved):
        if (new := rows.get(_key(old))) is None:
            reasons.append(f"{old.summary.title}: this run has no such row.")
        else:
            reasons += [f"{old.summary.title}: {lack}" for lack in _lacking(old, new)]
    extent = kind_named(run.results["kind"]).extent
    sizes = extent(run)
    reasons += [
        f"This run has {sizes.get(what, 0):,} {what}, and the approved one {size:,}."
        for what, size in extent(approved).items()
        if sizes.get(what, 0) < size
    ]
    return [*reasons, *_weaker_attacks(approved, run)]


def _key(row: Row) -> tuple[str, str]:
    return row.summary.title, portable(row.summary.threat[1])


def _lacking(old: Row, new: Row) -> Iterator[str]:
    before, after = old.summary.flat(), new.summary.flat()
    if figures := [name for name in old.summary.compared if name in before and name not in after]:
        yield f"this run doesn't measure {listed(figures)}."
    if old.samples is None or new.samples is None:
        return
    if len(missing := old.samples.index.difference(new.samples.index)):
        yield f"this run lacks {len(missing):,} of the {len(old.samples):,} approved samples."


def _weaker_attacks(approved: StoredRun, run: StoredRun) -> Iterator[str]:
    """A key that one release didn't store doesn't count."""
    old, new = (each.json("experiment.json") for each in (approved, run))
    if "effort" in old and "effort" in new:
        before, after = (_EFFORTS.index(each["effort"]) for each in (old, new))
        if after < before:
            yield f"This run's effort is {new['effort']}, and the approved one's {old['effort']}."
    if "attacks" in old and "attacks" in new:
        # No list stands for the default suite, which no list of attacks includes.
        wanted, ran = (each["attacks"] or [None] for each in (old, new))
        if not all(any(same_values(attack, other) for other in ran) for attack in wanted):
            yield "This run leaves out or changes attacks that the approved one ran."
