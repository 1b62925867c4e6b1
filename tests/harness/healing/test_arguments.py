"""Each argument of `heal` takes effect, or the call is refused."""

import pytest

import selfhealing as sh
from selfhealing.api.options import Plugin
from selfhealing.plugins.trainers.adversarial import PGDTraining

RANK = {"name": "pca", "rank": 8}


pytestmark = pytest.mark.filterwarnings("ignore:with the settings that were given")


class Silent(Plugin):
    def train(self, model, data):
        pass


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"eps": 0.1, "trainer": "erm"}, "would ignore the threat"),
        ({"eps": 0.1, "trainer": Silent()}, "would ignore the threat"),
        ({"eps": 0.1, "trainer": {"eps": 0.2}}, "a budget of its own"),
        ({"eps": 0.1, "trainer": {"norm": "l2"}}, "a budget of its own"),
        ({"eps": 0.1, "trainer": PGDTraining(eps=0.2)}, "a budget of its own"),
        ({"threat": "blur", "trainer": {"eps": 0.2}}, "a budget of its own"),
        ({"threat": "blur", "trainer": {"name": "pgd-at", "eps": 0.2}}, "a budget of its own"),
        ({"threat": {"eps": 0.1, "target": 3}}, "no target"),
        ({"eps": 0.1, "threat": "blur"}, "either eps or a threat"),
        ({"norm": "l2", "threat": {"eps": 0.1}}, "norm goes with eps"),
        ({"eps": 0.1, "minutes": 1, "trainer": {"minutes": 2}}, "minutes differ"),
        ({"embedding": RANK, "bounds": (0, 0.5)}, "outside the bounds"),
    ],
)
def test_a_conflict_is_refused(mlp, digits, given, cause):
    with pytest.raises(sh.InputError, match=cause):
        sh.heal(mlp, digits.train, **given)


def test_norm_and_eps_spell_a_threat_as_in_evaluate(mlp, digits):
    data, short = digits.train.take(slice(100)), {"epochs": 1}
    first = sh.heal(mlp, data, norm="l2", eps="1/2", trainer=short)
    second = sh.heal(mlp, data, threat={"norm": "l2", "eps": 0.5}, trainer=short)
    assert first(data[0]).equal(second(data[0]))
