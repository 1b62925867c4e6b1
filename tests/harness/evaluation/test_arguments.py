"""Each argument of `evaluate` and `pretrained` takes effect, or the call is refused."""

import pytest

import selfhealing as sh


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"norm": "l2", "threat": {"eps": 0.5}}, "norm goes with eps"),
        ({"norm": "l2", "threat": "blur"}, "norm goes with eps"),
        ({"threat": {"eps": 0.1, "target": 1}, "target": 2}, "give the target once"),
        ({"threat": [{"eps": 0.1}, {"eps": 1, "norm": "l2"}], "curve": True}, "a union has no"),
        ({"eps": 0.1, "attacks": ["pgd"], "effort": "thorough"}, "effort changes none"),
        ({"eps": 0, "curve": True}, "curve doesn't apply to a budget of 0"),
        ({"threat": {"eps": 0.1, "channels": "last"}}, "treats all values alike"),
        *(
            ({"threat": "blur", key: value}, f"{key} doesn't apply to a corruption")
            for key, value in {"attacks": ["pgd"], "effort": "quick", "rho": 0.1}.items()
        ),
    ],
)
def test_an_argument_without_effect_is_refused(mlp, digits, options, cause):
    with pytest.raises(sh.InputError, match=cause):
        sh.evaluate(mlp, digits.test.take(slice(4)), **options)


def test_effort_reaches_a_chosen_attack(mlp, digits):
    data, options = digits.test.take(slice(8)), {"eps": 0.05}
    by_argument = sh.evaluate(mlp, data, attacks=["cascade"], effort="quick", **options)
    by_table = sh.evaluate(mlp, data, attacks=[{"name": "cascade", "effort": "quick"}], **options)
    assert by_argument.adversarial.equal(by_table.adversarial)


def test_the_options_of_pretrained_are_kept_or_refused(mlp, digits):
    data = digits.test.take(slice(4))
    named = sh.pretrained(sh.pretrained(mlp, labels=list("abcdefghij")), mean=0, std=1)
    assert set(sh.evaluate(named, data, eps=0).samples["class"]) <= set("abcdefghij")
    with pytest.raises(sh.InputError, match="10 outputs, but 2 labels"):
        sh.evaluate(sh.pretrained(mlp, labels=["a", "b"]), data, eps=0)
    with pytest.raises(sh.InputError, match="leave out name"):
        sh.pretrained("a.py:build", name="mlp")
