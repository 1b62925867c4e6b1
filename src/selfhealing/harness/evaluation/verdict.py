"""The sentence that says whether a defence helped, by a paired test."""

from collections.abc import Sequence
from typing import Literal

from selfhealing.api.modality import Finding
from selfhealing.harness.core.stats import Share, p_text
from selfhealing.harness.evaluation.figures import Figures

_Outcome = Literal["helped", "made no significant difference", "hurt"]


def overall_verdict(
    figures: Figures,
    figure: str,
    findings: Sequence[Finding],
    *,
    baseline_trusted: bool,
    named_baseline: bool,
) -> str:
    """State `robust`, which is called `figure`, and how it compares with any baseline's."""
    robust, baseline = figures.robust, figures.baseline
    if doubts := [str(finding) for finding in findings if not finding.trusted]:
        return f"No verdict: {figure} may be well below {robust.value:.1%}. {' '.join(doubts)}"
    if baseline is None:
        return f"{figure[0].upper()}{figure[1:]} is {robust}."
    if named_baseline:
        subject, other = "The change from the baseline", "baseline"
    else:
        subject, other = "The defence", "undefended model"
    outcome, evidence = _paired_test(baseline, figures)
    # A baseline that is too high can only hide a gain, so a gain alone still stands.
    if not baseline_trusted and outcome != "helped":
        return (
            f"No verdict: {figure} is {robust.value:.1%}, and the "
            f"{other}'s may be well below {baseline.robust.value:.1%}."
        )
    return f"{subject} {outcome}: {figure} {evidence}."


def _paired_test(before: Figures, after: Figures) -> tuple[_Outcome, str]:
    """Return the outcome and its evidence: McNemar's test where it applies, or else a bootstrap."""
    test = after.comparison
    if test is None:
        new, old = after.statistic("robust"), before.statistic("robust")
        gain = Share.resampled(lambda rows: new(rows) - old(rows), len(after.samples))
        outcome = _outcome(significant=gain.low > 0 or gain.high < 0, better=gain.low > 0)
        return outcome, f"changed by {gain} (paired bootstrap)"
    evidence = (
        f"went from {before.robust.value:.1%} to {after.robust.value:.1%} (samples gained: "
        f"{test.gained}, lost: {test.lost}; exact McNemar {p_text(test.p_value)}), and clean "
        f"{after.criterion.measure} from {before.clean.value:.1%} to {after.clean.value:.1%}"
    )
    return _outcome(test.significant, better=test.gained > test.lost), evidence


def _outcome(significant: bool, better: bool) -> _Outcome:
    if not significant:
        return "made no significant difference"
    return "helped" if better else "hurt"
