"""`selfhealing verify` on others' controllers, embeddings and claims."""

import json

import pytest

from selfhealing._internal.registry.lookup import installed

PARTS = """
from selfhealing import Ref, hookimpl
from selfhealing.api.control import Law
from selfhealing.api.options import Plugin
from selfhealing.plugins.embeddings.pca import PCA, Subspace

class Pull(Law):
    def steer(self, index, state):
        return state + self.gain * (self.projections[index](state) - state)

class Mine(Plugin):
    c: float = 1.0

    def prepare(self, system):
        return lambda projections: self.restore(projections, {})

    def restore(self, projections, tensors):
        law, c = Pull(projections), self.c
        law.gain = GAIN
        return law

@hookimpl
def register_controllers():
    yield Ref("mine", Mine, "A pull")
"""
HALFWAY = """
from selfhealing import Ref, hookimpl
from selfhealing.plugins.embeddings.pca import PCA

class Halfway(PCA):
    def start(self, site):
        fit = super().start(site)
        whole = fit.projection
        fit.projection = lambda share: lambda state: (state + whole(share)(state)) / 2
        return fit

@hookimpl
def register_embeddings():
    yield Ref("halfway", Halfway, "No projection")
"""
CLAIM = """
from hypothesis import strategies as st
from selfhealing import Ref, hookimpl
from selfhealing.api.claim import Check, at_most

class Small:
    source = "Notes"

    def checks(self):
        below = lambda most: lambda n: [at_most("n", n, most)]
        yield Check("n ≤ 9", st.integers(0, 9), below(9), {"n ≤ 3": below(3)})

@hookimpl
def register_claims():
    yield Ref("small", Small, "Digits are small")
"""


@pytest.fixture
def verified(command, tmp_path):
    def run(source, *arguments):
        (tmp_path / "mine.py").write_text(source, "utf-8")
        installed.cache_clear()
        status, out, err = command("verify", tmp_path / "mine.py", *arguments, "--json")
        return status, json.loads(out) if out else err

    yield run
    installed.cache_clear()


def counterexamples(outcome):
    return [each["counterexample"] for each in outcome["statements"] if "counterexample" in each]


def test_a_right_controller_passes(verified):
    status, (outcome,) = verified(PARTS.replace("GAIN", "1 / (1 + c)"), "--examples", 15)
    assert (status, outcome["id"], outcome["status"]) == (0, "controller mine", "holds")


@pytest.mark.parametrize(
    "gain",
    ["1 / (2 + c)", *(pytest.param(x, marks=pytest.mark.slow) for x in ("-0.5", "2.5", "0"))],
)
def test_a_wrong_controller_fails_on_a_small_case(verified, gain):
    status, (outcome,) = verified(PARTS.replace("GAIN", gain), "--examples", 15)
    assert (status, outcome["status"]) == (1, "fails")
    case = counterexamples(outcome)[0]["case"]
    assert (len(case["layers"]), len(case["z"])) == (1, 2)
    assert {*case["z"]} <= {-1, 0, 1}


def test_an_embedding_that_is_no_projection_fails(verified):
    status, (outcome,) = verified(HALFWAY, "--examples", 15)
    assert status == 1
    assert "second projection" in counterexamples(outcome)[0]["what"]


def test_a_file_of_claims_needs_no_packaging(verified):
    status, (outcome,) = verified(CLAIM)
    assert (status, outcome["id"]) == (0, "small")
    status, message = verified("x = 1")
    assert status == 2
    assert "registers no claim" in message


@pytest.mark.slow
def test_the_built_in_parts_pass(command):
    controllers = [f"--controller={name}" for name in ("greedy", "riccati", "lqr", "pmp")]
    assert command("verify", *controllers, "--embedding=pca", "--embedding=tucker")[0] == 0
