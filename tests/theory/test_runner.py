"""Statuses, on toy claims whose truth is known."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import strategies as st

from selfhealing._internal.registry.lookup import Entry, installed
from selfhealing.api.claim import Check, Misprint, at_most, equal
from selfhealing.api.hooks import Ref
from selfhealing.theory.runner import verify
from selfhealing.theory.search import search
from selfhealing.theory.summary import as_json

NUMBERS = st.integers(0, 1000)


def below(limit):
    return lambda n: [at_most("n", n, limit)]


def crash(_):
    raise RuntimeError("no result")


TRUE = Check("n ≤ 1000", NUMBERS, below(1000), {"n ≤ 10": below(10)})
FALSE = Check("n ≤ 41", NUMBERS, below(41), {"n ≤ 10": below(10)})


@dataclass
class Toy:
    parts: tuple
    source = "a test"

    def checks(self):
        print("a claim that talks")
        return self.parts


@pytest.fixture
def register(monkeypatch):
    def add(*parts):
        entry = Entry("claim", "tests", Ref("toy", lambda: Toy(parts), "A toy"))
        monkeypatch.setitem(installed().entries["claim"], "toy", entry)
        return "toy"

    return add


def test_a_true_claim_holds_and_reports_its_worst_case(register):
    nearly = Check(
        "n = n",
        st.sampled_from([2, 3, 4]),
        lambda n: [equal("n", n + 1e-10 * n**2, n), at_most("n", n, 5)],
        {"n ≤ 3": below(3)},
    )
    outcome = verify(register(nearly), 50, 0)
    assert (outcome.status, outcome.examples) == ("holds", 3)
    assert outcome.error == pytest.approx(4e-10, rel=1e-3)
    assert outcome.slack == pytest.approx(1 / 5)


def test_a_misprint_is_shown_with_its_smallest_counterexample(register):
    outcome = verify(register(TRUE, Misprint("n ≤ 41", NUMBERS, below(41), "1000")), 1, 0)
    assert outcome.status == "holds-corrected"
    assert [example.case for _, example in outcome.shown] == [42]


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ([FALSE], "is false"),
        ([Check("x", NUMBERS, below(1000), {"true": below(2000)})], "should be false"),
        ([TRUE, Misprint("true", NUMBERS, below(2000), "none")], "should be false"),
        ([Check("x", NUMBERS, below(1000), {})], "has no wrong variant"),
        ([Check("x", NUMBERS, lambda _: [], TRUE.wrong)], "compared nothing"),
        ([Check("x", NUMBERS, below(np.nan), TRUE.wrong)], "is false"),
        ([Check("x", NUMBERS, crash, TRUE.wrong)], "crashed with RuntimeError: no result"),
        ([Check("x", NUMBERS, below(1000), {"crash": crash})], "crashed"),
        ([Misprint("n ≤ 41", NUMBERS, below(41), "1000")], "has no check"),
    ],
)
def test_false_vacuous_and_broken_claims_fail(register, parts, problem):
    outcome = verify(register(*parts), 100, 0)
    assert outcome.status == "fails"
    assert [problem in each for each in outcome.problems] == [True]
    json.loads(as_json([outcome]), parse_constant=pytest.fail)


def test_a_failure_exits_with_1_and_stops_no_other_claim(register, command, tmp_path):
    status, out, _ = command("verify", register(FALSE), "euler-error", "--json", "--out", tmp_path)
    toy, euler = json.loads(out)
    assert (status, toy["status"], euler["status"]) == (1, "fails", "holds")
    assert toy["statements"][0]["counterexample"]["case"] == 42
    assert "n is 42, above 41" in (tmp_path / "theory.html").read_text(encoding="utf-8")


def test_a_claim_that_cannot_be_imported_fails(monkeypatch, command, tmp_path):
    entry = Entry("claim", "tests", Ref("toy", "no_such_module:Toy"))
    monkeypatch.setitem(installed().entries["claim"], "toy", entry)
    status, out, _ = command("verify", "toy", "--out", tmp_path)
    assert status == 1
    assert "No module named 'no_such_module'" in out


def test_arrays_are_judged_by_their_worst_entry():
    assert equal("x", [1, 5, 3], [1, 2, 3.5]).measured == 5
    assert at_most("x", [-9, 2.5], 2).measured == 2.5
    assert at_most("x", [-9, 2], 2).holds
    assert not equal("x", [1, np.nan, 1], 1).holds
    assert at_most("x", 1, np.inf).holds
    assert not at_most("x", np.inf, 1).holds
    assert equal("x", 1e12 + 1, 1e12).holds


def test_a_search_refuses_when_hypothesis_has_dropped_a_name_that_it_needs(monkeypatch):
    monkeypatch.delattr("hypothesis.internal.conjecture.providers._get_local_constants")
    with pytest.raises(RuntimeError, match="a seed would no longer fix the cases"):
        search(st.integers(), lambda _: (), 1, "0")
