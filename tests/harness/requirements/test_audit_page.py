"""What an audit's page says first."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats.contingency import relative_risk

import selfhealing as sh
from selfhealing.harness.requirements.audit_gaps import selection_ratios

GROUPS = np.repeat(["large", "small", "tiny"], [1000, 500, 2])
SAID = np.r_[np.arange(1000) < 600, np.arange(500) < 150, [False, False]].astype(int)
PARITY = [{"name": "demographic-parity", "level": 0.05, "groups": ["large", "small"]}]


def test_the_ratios_and_their_intervals_are_near_those_of_a_relative_risk():
    ratios = selection_ratios(sh.audit(None, SAID, GROUPS).intervals).set_index("group")
    expected = relative_risk(150, 500, 600, 1000).confidence_interval()
    assert ratios["value"].tolist() == pytest.approx([1, 0.5, 0])
    assert ratios.loc["small", ["low", "high"]].tolist() == pytest.approx(expected, abs=0.01)
    assert ratios.loc["tiny", "high"] > 0.8


def test_it_opens_with_the_verdict_and_a_gap_that_no_tiny_group_decides(tmp_path):
    sh.audit(None, SAID, GROUPS, PARITY, independent=True).report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    parts = (
        "Not met: 2 of the 4",
        "60.0% for large and 30.0% for small",
        "the outcome &#39;1&#39;",
        "<img",
        "<table",
    )
    assert sorted(parts, key=page.index) == list(parts)
    assert 'class="short bad">not met' in page


def test_two_sets_of_predictions_give_before_and_after(command, tmp_path):
    even = np.arange(len(SAID)) % 2
    pd.DataFrame({"old": SAID, "prediction": even, "g": GROUPS}).to_csv(
        tmp_path / "rows.csv", index=False
    )
    options = "--label=", "--group=g", "--before=old", "--out", tmp_path / "page.html"
    assert command("audit", tmp_path / "rows.csv", *options)[0] == 0
    before, after = (tmp_path / "page.html").read_text("utf-8").split("<h2>After</h2>")
    assert "30.0% for small" in before
    assert "The two intervals overlap" in after
    with pytest.raises(sh.InputError, match="same groups"):
        sh.audit(None, even, GROUPS).report(tmp_path / "b.html", before=sh.audit(None, SAID, even))
