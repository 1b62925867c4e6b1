"""What every registered claim must do, ours and others'."""

from functools import cache

import pytest

from selfhealing._internal.registry.lookup import installed
from selfhealing.cli.verify import EXAMPLES
from selfhealing.theory.runner import verify

pytestmark = pytest.mark.parametrize("name", installed().entries["claim"])


@cache
def outcome(name):
    return verify(name, EXAMPLES, seed=1)


def test_the_claim_holds_on_every_example(name):
    assert outcome(name).problems == []
    assert outcome(name).examples > 0


def test_every_wrong_variant_is_refuted(name):
    variants = outcome(name).of("wrong")
    assert len(variants) >= len(outcome(name).of("check")) > 0
    assert [each.says for each in variants if each.found.counterexample is None] == []
