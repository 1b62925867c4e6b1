"""The sentence that says whether a defence helped, by a paired test."""

from collections.abc import Sequence
from typing import Literal

from selfhealing.api.modality import Finding
from selfhealing.harness.core.stats import p_text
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
    """State the judged figure, which is called `figure`, and how it compares with a baseline's."""
    judged, baseline = figures.judged, figures.baseline
    value, worse = figures.in_words(judged.value), "above" if figures.is_error else "below"
    if doubts := [str(finding) for finding in findings if not finding.trusted]:
        return f"No verdict: {figure} may be well {worse} {value}. {' '.join(doubts)}"
    if baseline is None:
        return f"{figure[0].upper()}{figure[1:]} is {judged}."
    if named_baseline:
        subject, other = "The change from the baseline", "baseline"
    else:
        subject, other = "The defence", "undefended model"
    outcome, evidence = _paired_test(baseline, figures)
    # A baseline that is too high can only hide a gain, so a gain alone still stands.
    if not baseline_trusted and outcome != "helped":
        return (
            f"No verdict: {figure} is {value}, and the "
            f"{other}'s may be well {worse} {baseline.in_words(baseline.judged.value)}."
        )
    return f"{subject} {outcome}: {figure} {evidence}."


def _paired_test(before: Figures, after: Figures) -> tuple[_Outcome, str]:
    """Return the outcome and its evidence: McNemar's test where it applies, or else a bootstrap."""
    if change := after.change:
        rose, fell = change.low > 0, change.high < 0
        outcome = _outcome(significant=rose or fell, better=fell if after.is_error else rose)
        return outcome, f"changed by {change} (paired bootstrap)"
    test = after.comparison
    assert test is not None
    evidence = (
        f"went from {before.judged.value:.1%} to {after.judged.value:.1%} (samples gained: "
        f"{test.gained}, lost: {test.lost}; exact McNemar {p_text(test.p_value)})"
    )
    if after.stage != "clean":
        evidence += (
            f", and clean {after.criterion.measure} from {before.clean.value:.1%} to "
            f"{after.clean.value:.1%}"
        )
    return _outcome(test.significant, better=test.gained > test.lost), evidence


def _outcome(significant: bool, better: bool) -> _Outcome:
    if not significant:
        return "made no significant difference"
    return "helped" if better else "hurt"
