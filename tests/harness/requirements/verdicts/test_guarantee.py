"""`met` as a claim about the population."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.sparse import csr_array
from torch import nn

import selfhealing as sh
from benchmarks.requirements_guarantee import TWO, trial
from selfhealing.harness.requirements.verdicts.decisions import HeldOutEvidence, decided
from selfhealing.harness.requirements.verdicts.intervals import SumOfMeans
from selfhealing.harness.requirements.verdicts.means import Mean
from selfhealing.harness.requirements.verdicts.results import RequirementResult

pytestmark = pytest.mark.filterwarnings("ignore:Undecided", "ignore:Not met")
PARITY = {"name": "demographic-parity", "level": 0.05}


def flips(count, size):
    return (torch.arange(size) < count).double()


def statuses(*counts, level=0.5):
    results = [RequirementResult("rate", level, None, None, None, "met")] * len(counts)
    evidence = [
        HeldOutEvidence(SumOfMeans([(1.0, Mean.of(flips(k, 100)))]), level, level, 100)
        for k in counts
    ]
    return [each.status for each in decided(results, evidence, 0.95)]


def test_a_rates_bounds_are_scipys_exact_ones():
    rate, risks = SumOfMeans([(1.0, Mean.of(flips(7, 40)))]), np.array([0.025])
    exact = stats.binomtest(7, 40).proportion_ci(0.95)
    assert [rate.bound(risks, upper)[0] for upper in (False, True)] == pytest.approx(exact)


def test_the_confidence_is_shared_among_constraints():
    chances = stats.binom.cdf([39, 41], 100, 0.5)
    assert chances[0] < 0.05 / 2 < chances[1] < 0.05
    assert statuses(41, 41) == ["met", "met"]
    assert statuses(41, 50) == ["undecided", "undecided"]
    assert statuses(39, 50) == ["met", "undecided"]
    assert statuses(59) == ["not met"]
    assert statuses(59, 10) == ["undecided", "met"]


@pytest.mark.parametrize(("share", "size"), [(0.5, 1000), (0.1, 300)])
def test_a_disparitys_bound_is_wrong_about_as_often_as_it_may_be(share, size):
    random, truth, wrong = np.random.default_rng(0), (1 - share) * (0.6 - 0.3), []
    for _ in range(2000):
        own = random.binomial(size, share)
        sides = (flips(random.binomial(n, p), n) for n, p in ((own, 0.6), (size - own, 0.3)))
        wrong.append(
            SumOfMeans.of_contrast(*map(Mean.of, sides), 1).bound(np.array([0.05]), True)[0] < truth
        )
    assert 0.02 < np.mean(wrong) <= 0.05


def test_met_holds_in_the_population_where_the_training_rows_word_does_not():
    claimed, false = np.array([trial(TWO, 4000, 0.05, 0.95, s)[:2] for s in range(10)]).sum(0)
    assert (claimed >= 7, false) == (True, 0)
    assert any(trial(TWO, 4000, 0.05, None, seed)[1] for seed in range(5))


@pytest.mark.parametrize(("noise_columns", "met"), [(0, True), (600, False)])
def test_choosing_a_model_on_the_held_out_rows_never_narrows_its_bounds(noise_columns, met):
    """No bound may lie below the exact one for a fixed model.

    With many columns of noise the model overfits, so no choice passes and it is judged as trained.
    """
    x, y, _ = TWO.draw(2000, 0)
    x = np.c_[x, np.random.default_rng(0).normal(size=(2000, noise_columns))]
    wanted = [{"name": name, "level": 0.7} for name in ("precision", "recall")]
    result = sh.ConstrainedClassifier(wanted).fit(x, y).result_
    assert result.met == met
    for requirement in result.requirements:
        rate = requirement.held_out
        errors = stats.binomtest(round(rate.value * rate.n), rate.n, alternative="less")
        assert requirement.bound >= errors.proportion_ci(0.95).high


def test_held_out_rows_decide_and_never_guide_training():
    train, new = TWO.draw(2000, 0), TWO.draw(2000, 1)
    shifted = (new[0] + 2 * new[2][:, None], *new[1:])

    def trained(held_out):
        torch.manual_seed(0)
        return sh.train(nn.Linear(5, 2), train, [PARITY], held_out=held_out)

    alike, unlike, alone = trained(new), trained(shifted), trained(None)
    assert alike.model.weight.equal(unlike.model.weight)
    assert [each.status for each in (alike, unlike, alone)] == ["met", "not met", "undecided"]
    assert "no rows were held out" in alone.verdict


def test_a_small_group_is_undecided_and_named_with_the_rows_it_needs():
    x, y, sex = TWO.draw(6000, 0)
    race = np.where((np.arange(6000) < 46 * 2) & (sex == 0), "few", "many")
    frame = pd.DataFrame(x).add_prefix("x").assign(sex=np.array(["f", "m"])[sex], race=race)
    result = sh.ConstrainedClassifier([PARITY], groups=["sex", "race"]).fit(frame, y).result_
    small = result["rate of f & few, above"]
    assert (result.status, small.group) == ("undecided", "f & few")
    assert small.rows == (race == "few").sum() // 2
    assert 100 < small.rows_needed < 5000
    assert f"the group 'f & few' has {small.rows} to decide on and needs about" in result.verdict
    assert result["rate of m & many, below"].status == "met"


def test_the_rows_asked_for_are_enough():
    def audited(size):
        said = np.r_[flips(0.52 * size, size), flips(0.48 * size, size)]
        return sh.audit(said, said, np.repeat(["a", "b"], size), [PARITY], independent=True)

    needed = audited(100)["rate of a, above"].rows_needed
    assert audited(needed).met
    assert not audited(needed // 4).met


def test_a_requirement_that_is_never_met_says_which_epoch_was_kept():
    def size(model, x, y):
        return model.weight.square().sum()

    model = nn.Linear(5, 1)
    nn.init.zeros_(model.weight)
    wanted = [{"function": size, "level": 1e-4}]
    result = sh.train(model, TWO.draw(600, 0), wanted, dual_rate=0, epochs=4, overtime=0)
    losses = result.history["loss"]
    assert result.epoch == 1
    assert f"Epoch 1 of 4 came nearest, and was kept: it has loss {losses[0]:.3g}" in result.verdict
    assert f"{result.accuracy['train'].value:.1%}, where epoch 4 had loss" in result.verdict


@pytest.mark.parametrize(("exceptions", "status"), [(0.001, "not met"), (0.2, "met")])
def test_a_per_sample_requirement_bounds_the_share_of_exceptions(exceptions, status):
    wanted = {
        "function": lambda m, x, y: x[:, 4] + 0 * m(x)[:, 0],
        "level": 1.64,
        "per_sample": True,
    }
    result = sh.train(nn.Linear(5, 2), TWO.draw(1000, 0), [wanted], exceptions=exceptions, epochs=1)
    assert result.requirements[0].status == status
    assert 0.05 < result.requirements[0].bound < 0.09


def test_equalised_odds_on_adult_is_met_only_if_new_rows_agree(real_data):
    real_data("adult")
    wanted = [{"name": "equalised-odds", "level": 0.02}]
    result = sh.train(nn.Linear(104, 1), "adult", wanted, epochs=4, overtime=0)
    assert not result.met
    assert max(each.held_out.high for each in result.requirements) > 0.02
    assert all(e.held_out.value < e.bound <= 0.02 for e in result.requirements if e.status == "met")


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_train_takes_raw_targets_groups_weights_and_sparse_inputs():

    x, y, groups = TWO.draw(400, 0)

    def trained(*data, outputs=2, **options):
        torch.manual_seed(0)
        wanted = options.pop("requirements", [{"name": "loss-disparity", "level": 1}])
        return sh.train(nn.Linear(5, outputs), data, wanted, epochs=8, overtime=0, **options)

    plain = trained(x, y, groups).model.weight
    assert trained(csr_array(x), np.array(["no", "yes"])[y], groups).model.weight.equal(plain)
    assert trained(x, y.astype(float), groups).model.weight.equal(plain)
    assert len(trained(x, y, np.c_[groups, x[:, 4] > 0]).requirements) == 4
    by_class = trained(x, y, groups, class_weight={1: 9}).model
    assert by_class.weight.equal(trained(x, y, groups, sample_weight=1 + 8 * y).model.weight)
    assert by_class(torch.tensor(x).float()).argmax(1).float().mean() > y.mean() + 0.1
    for loss in (None, nn.MSELoss(reduction="none")):
        slope = trained(x, 0.5 * x[:, 3], groups, outputs=1, loss=loss, learning_rate=0.1)
        assert slope.model.weight[0].tolist() == pytest.approx([0, 0, 0, 0.5, 0], abs=0.05)
