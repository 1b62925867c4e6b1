"""`met` over drawn populations whose truth has a closed form."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.tables.copies import originals
from selfhealing.harness.requirements.verdicts.means import Mean

pytestmark = pytest.mark.filterwarnings("ignore:Undecided", "ignore:Not met")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=5)
ERRORS = st.floats(0.3, 1.5).map(stats.lognorm) | st.floats(2.5, 10).map(stats.t)
DRAWS = 40
MOST_FALSE = stats.binom.ppf(0.95, DRAWS, 0.05)


def audited_loss(errors, level, **options):
    """The second group has light errors, so the first decides."""
    said, groups = np.r_[errors, 0.5, 0.25], np.r_[np.zeros(len(errors)), 1, 1]
    wanted = [{"name": "group-loss", "level": level, "groups": ["0.0"], **options}]
    return sh.audit(0 * said, said, groups, wanted, regression=True)


@SEEDED
@given(ERRORS, st.sampled_from([30, 100, 1000]))
@example(stats.lognorm(1), 100)
@example(stats.t(3), 1000)
def test_a_loss_just_over_its_level_is_seldom_met(errors, rows):
    level = 0.999 * errors.moment(2)
    false = sum(audited_loss(errors.rvs(rows, seed), level).met for seed in range(DRAWS))
    assert false <= MOST_FALSE


@SEEDED
@given(st.floats(0.005, 0.5), st.sampled_from([10, 100, 1000]))
def test_a_capped_loss_of_rare_disasters_is_seldom_falsely_met(chance, rows):
    draws = (np.random.default_rng(seed).random(rows) for seed in range(DRAWS))
    level = 0.999 * (100 * chance + 0.25 * (1 - chance))
    found = [audited_loss(np.where(x < chance, 1e3, 0.5), level, cap=100).met for x in draws]
    assert sum(found) <= MOST_FALSE


def test_a_loss_well_inside_its_level_is_met_and_its_cap_is_stated():
    light, heavy = stats.norm.rvs(size=2000, random_state=0), stats.t(3).rvs(2000, 0)
    found = audited_loss(light, 1.5)
    assert found.met
    assert f"{found.requirements[0].clipped_at[0]:.3g}" in found.verdict
    assert audited_loss(heavy, 3).status == "undecided"
    assert audited_loss(heavy, 3, cap=25)["loss of 0.0, capped at 25"].status == "met"


@pytest.mark.parametrize(("rows", "cap"), [(30, 10), (200, 10), (200, 300)])
def test_the_bound_is_the_quantile_of_a_dirichlet_mean(rows, cap):
    random = np.random.default_rng(0)
    values = random.exponential(size=rows)
    means = random.dirichlet(np.ones(rows + 1), 20_000) @ np.r_[values, cap]
    error = Mean.of(torch.tensor(values), (0, cap)).error(np.array([0.05]), upward=True)[0]
    assert error == pytest.approx(np.quantile(means, 0.95) - values.mean(), rel=0.05)


@SEEDED
@given(st.floats(0.05, 0.5), st.floats(0.05, 0.6), st.integers(1, 20))
def test_a_disparity_just_over_its_level_is_seldom_met_however_often_people_recur(
    share, rate, most
):
    false = 0
    for seed in range(DRAWS):
        random = np.random.default_rng(seed)
        small = random.random(2000) < share
        said = random.random(2000) < rate + small * 0.1001 / (1 - share)
        ids = np.repeat(np.arange(2000), random.integers(1, most + 1, 2000))
        wanted = [{"name": "demographic-parity", "level": 0.1}]
        false += sh.audit(None, said[ids], small[ids], wanted, ids=ids).met
    assert false <= MOST_FALSE


@settings(SEEDED, max_examples=3)
@given(st.integers(4, 12), st.booleans(), st.sampled_from(["estimator", "train", "ids"]))
@example(8, False, "estimator")
@example(8, True, "train")
@example(8, False, "ids")
@example(11, True, "ids")
def test_copies_of_noise_never_meet_a_recall_that_needs_signal(copies, one_class, way):
    random = np.random.default_rng(copies)
    x, y = random.normal(size=(120, 100)), random.integers(2, size=120)
    ids = np.repeat(np.arange(120), np.where(y | (not one_class), copies, 1))
    wanted = [{"name": name, "level": 0.75} for name in ("precision", "recall")]
    if way == "train":
        result = sh.train(nn.Linear(100, 2), (x[ids], y[ids]), wanted, overtime=0)
    else:
        rows = x[ids] + (way == "ids") * random.normal(0, 0.01, (len(ids), 100))
        model = sh.ConstrainedClassifier(wanted, epochs=30)
        result = model.fit(rows, y[ids], ids=ids if way == "ids" else None).result_
    assert result.accuracy["train"].value > 0.8
    assert (result.met, result.accuracy["held_out"].n) == (False, 60)


def test_rows_that_are_equal_by_chance_all_count():
    table = pd.DataFrame(np.random.default_rng(0).integers(3, size=(5000, 6)))
    assert (originals(table) == np.arange(5000)).all()


@pytest.mark.parametrize("name", ["adult", "compas"])
def test_real_tables_have_few_copies_until_they_are_doubled(name, real_data):
    real_data(name)
    table = build("dataset", name).frame()
    assert len(set(originals(table))) > 0.995 * len(table)
    assert len(set(originals(pd.concat([table, table])))) <= len(table)


def test_a_table_files_copies_stay_on_one_side(tmp_path):
    x = np.random.default_rng(0).normal(size=100)
    table = pd.DataFrame({"x": x, "y": x > 0, "g": np.arange(100) % 2})
    pd.concat([table] * 5).to_csv(path := tmp_path / "t.csv", index=False)
    parts = build("dataset", {"name": "table", "path": path, "label": "y", "group": "g"}).table()
    assert len(parts.test.labels) >= 50
    assert not torch.isin(parts.test.features, parts.train.features).any()
