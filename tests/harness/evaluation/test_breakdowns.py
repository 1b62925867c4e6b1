"""Figures by class and by group, and any two models, against pandas and SciPy."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from torch.utils.data import DataLoader, TensorDataset

import selfhealing as sh

QUICK = {"eps": 0.05, "effort": "quick"}


def test_a_harmed_class_and_group_are_named(mlp, digits):
    x, y = digits.test.take(slice(200))
    new, groups = deepcopy(mlp), np.where(y < 5, "low", "high")
    [*new.parameters()][-1].data[3] -= 100
    result = sh.evaluate(new, (x, y), baseline=mlp, groups=groups, **QUICK)
    table = result.samples.assign(old=result.baseline.samples["robust"])
    for found, key in ((result.by_class, "label"), (result.by_group, "group")):
        means = table.groupby(key)[["clean", "oblivious", "robust"]].mean()
        pd.testing.assert_frame_equal(found[means.columns], means, check_names=False)
        for name, rows in table.groupby(key):
            wilson = stats.binomtest(rows["robust"].sum(), len(rows)).proportion_ci(method="wilson")
            assert [*found.loc[name, ["robust_low", "robust_high"]]] == pytest.approx([*wilson])
            changed = rows[rows["robust"] != rows["old"]]["robust"]
            p_value = stats.binomtest(changed.sum(), len(changed)).pvalue if len(changed) else 1
            assert found.loc[name, "p_value"] == pytest.approx(p_value)
    assert result.by_class.loc[3, "p_adjusted"] == 10 * result.by_class.loc[3, "p_value"]
    for words in ("worst class is 3:", "10 comparisons: class 3.", "2 comparisons: group low."):
        assert words in result.verdict
    transferred = new(result.baseline.adversarial).argmax(1) == y
    assert (transferred & (new(x).argmax(1) == y)).tolist() == table["oblivious"].tolist()
    assert repr(result).startswith(result.verdict)
    assert [t.get_text() for t in result.plot().axes[0].get_yticklabels()] == ["low", "high"]


@pytest.mark.slow
def test_a_baseline_never_raises_a_healed_models_figure(mlp, cnn, digits):
    healed = sh.heal(mlp, digits.train.take(slice(200)), embedding={"name": "pca", "rank": 20})
    data = digits.test.take(slice(24))
    alone = sh.evaluate(healed, data, **QUICK).samples["robust"]
    as_new = sh.evaluate(healed, data, baseline=cnn, **QUICK)
    as_old = sh.evaluate(cnn, data, baseline=healed, **QUICK).baseline
    assert (as_new.samples["robust"] <= alone & as_new.samples["oblivious"]).all()
    assert (as_old.samples["robust"] <= alone).all()
    assert as_old.oblivious is None


@pytest.mark.slow
def test_estimators_are_compared_on_a_frame_with_a_group_column():
    x = pd.DataFrame(
        np.random.default_rng(0).random((30, 2)), columns=["a", "b"], index=range(30, 0, -1)
    )
    x["site"], y = [0, 1] * 15, np.where(x["a"] > 0.5, "yes", "no")
    tree, line = (each.fit(x, y) for each in (DecisionTreeClassifier(), LogisticRegression(C=1e3)))
    result = sh.evaluate(tree, (x, y), eps={"a": 0.1}, baseline=line, groups="site", effort="quick")
    assert list(result.by_class.index) == ["no", "yes"]
    safe = (x["a"] - tree.tree_.threshold[0]).abs() > 0.1
    assert result.by_group["robust"].tolist() == safe.groupby(x["site"]).mean().tolist()
    with pytest.raises(sh.InputError, match="another order"):
        sh.evaluate(tree, (x, y), eps=0.1, groups=x["site"].sort_index())


def test_models_of_texts_are_compared():
    def liking(*words):
        return lambda texts: np.array([[0.5, sum(w in t for w in words)] for t in texts])

    data = ["a good and fine film"] * 8 + ["a dull film"] * 2, [1] * 8 + [0] * 2
    threat = {"name": "edits", "words": 0.2}
    result = sh.evaluate(liking("good", "fine"), data, threat=threat, baseline=liking("good"))
    assert result.by_class.loc[1, ["baseline", "oblivious", "robust"]].tolist() == [0, 1, 1]
    assert result.comparison.p_value == 2 / 2**8


@pytest.mark.parametrize(
    ("groups", "shuffle", "cause"),
    [
        ([0, 1], False, "4 samples, but groups"),
        (["a", None, "b", "b"], False, "1 samples have no group"),
        ("sex", False, "no DataFrame"),
        (3, False, "one name or number"),
        (torch.arange(4), True, "must not shuffle"),
    ],
)
def test_groups_that_do_not_fit_are_refused(mlp, digits, groups, shuffle, cause):
    loader = DataLoader(TensorDataset(*digits.test.take(slice(4))), 2, shuffle)
    with pytest.raises(sh.InputError, match=cause):
        sh.evaluate(mlp, loader, groups=groups, **QUICK)
