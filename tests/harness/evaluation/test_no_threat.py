import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.io import wavfile
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import selfhealing as sh

RANDOM = torch.Generator().manual_seed(0)
X = 5 * torch.randn(300, 3, generator=RANDOM)
NOISY = X + 3 * torch.randn(300, 3, generator=RANDOM)
Y, GROUPS = NOISY.argmax(1), np.where(X[:, 0] > 0, "high", "low")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def assert_says_nothing_of_attacks(result):
    assert (result.robust, result.oblivious, result.adversarial) == (None, None, None)
    frames = [result.samples, result.by_class, result.by_group]
    shown = [repr(result), result._repr_html_(), json.dumps(result.summary())]
    shown += [" ".join(frame.columns) for frame in frames if frame is not None]
    assert not re.findall("robust|attack|adversar|oblivious|surviv", " ".join(shown).lower())


def test_accuracy_by_class_and_group_needs_no_bounds():
    result = sh.evaluate(nn.Identity(), (X, Y), groups=GROUPS)
    right = pd.Series((X.argmax(1) == Y).numpy())
    assert result.clean.value == pytest.approx(right.mean())
    assert result.by_class["clean"].tolist() == pytest.approx(
        metrics.recall_score(Y, X.argmax(1), average=None)
    )
    assert result.by_group["clean"].to_dict() == pytest.approx(dict(right.groupby(GROUPS).mean()))
    assert result.verdict.startswith(f"Accuracy is {result.clean}. The worst class is ")
    assert [text.get_text() for text in result.plot().legends[0].texts] == ["accuracy"]
    assert_says_nothing_of_attacks(result)


def test_the_paired_test_is_mcnemars_on_the_data_as_it_is():
    old = Calls(lambda x: x * torch.tensor([1, 1, -1]))
    result = sh.evaluate(nn.Identity(), (X, Y), baseline=old)
    before, after = old(X).argmax(1) == Y, X.argmax(1) == Y
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    assert (result.comparison.gained, result.comparison.lost) == (gained, lost)
    assert result.comparison.p_value == pytest.approx(stats.binomtest(gained, gained + lost).pvalue)
    assert result.verdict.startswith("The change from the baseline helped: accuracy went from")
    assert result.summary()["baseline"]["value"] == pytest.approx(float(before.float().mean()))
    assert_says_nothing_of_attacks(result)


def test_a_healed_model_is_compared_with_its_own_undefended_model():
    model = nn.Sequential(nn.Identity())
    healed = sh.heal(model, (X, Y), sites=["input"], embedding={"name": "pca", "rank": 1})
    result = sh.evaluate(healed, (X, Y))
    assert result.baseline.clean == sh.evaluate(model, (X, Y)).clean
    assert result.clean.value == pytest.approx(float((healed(X).argmax(1) == Y).float().mean()))
    assert result.verdict.startswith("The defence hurt")


@pytest.mark.parametrize(
    "option",
    [
        {"attacks": ["pgd"]},
        {"curve": True},
        {"rho": 0.1},
        {"planted": True},
        {"target": 0},
        {"effort": "quick"},
        {"input": 0},
    ],
    ids=str,
)
def test_an_attacks_arguments_are_refused(option):
    with pytest.raises(sh.InputError, match=f"{next(iter(option))} needs a threat"):
        sh.evaluate(nn.Identity(), (X, Y), **option)


def test_bounds_that_are_given_are_checked():
    with pytest.raises(sh.InputError, match="outside the bounds"):
        sh.evaluate(nn.Identity(), (X, Y), bounds=(-1, 1))


@pytest.mark.parametrize(
    "amounts", [NOISY[:, 0], NOISY[:, 0].round().long()], ids=["real", "whole"]
)
def test_amounts_without_a_tolerance_give_the_mean_error(amounts):
    first, second = Calls(lambda x: x[:, 0]), Calls(lambda x: x[:, 1])
    result = sh.evaluate(first, (X, amounts), baseline=second, groups=GROUPS)
    errors, old_errors = ((X[:, column] - amounts).abs().numpy() for column in (0, 1))
    assert (result.measure, result.clean.value) == ("mean error", pytest.approx(errors.mean()))
    paired = stats.ttest_rel(errors, old_errors).confidence_interval()
    assert (result.change.low, result.change.high) == pytest.approx(tuple(paired), abs=0.15)
    assert "helped" in result.verdict
    assert "%" not in result.verdict
    assert (
        f"The worst group is {pd.Series(errors).groupby(GROUPS).mean().idxmax()}" in result.verdict
    )
    assert "hurt" in sh.evaluate(second, (X, amounts), baseline=first).verdict
    assert result.plot().axes[0].get_xlim()[1] > old_errors.mean()
    assert_says_nothing_of_attacks(result)


def test_amounts_with_a_tolerance_give_the_share_within_it_and_the_error():
    result = sh.evaluate(Calls(lambda x: x[:, 0]), (X, NOISY[:, 0]), tolerance=2)
    errors = (X - NOISY)[:, 0].abs()
    assert result.clean.value == pytest.approx(float((errors <= 2).float().mean()))
    assert result.mean_error["clean"].value == pytest.approx(float(errors.mean()))
    assert_says_nothing_of_attacks(result)


def test_several_labels_give_the_mean_average_precision():
    result = sh.evaluate(nn.Identity(), (X, NOISY > 0), baseline=Calls(torch.neg))
    assert result.clean.value == pytest.approx(metrics.average_precision_score(NOISY > 0, X))
    assert "helped" in result.verdict
    assert_says_nothing_of_attacks(result)


def test_masks_give_pixel_accuracy_and_iou():
    scores, masks = X.view(25, 3, 4, 3).movedim(-1, 1), Y.view(25, 3, 4)
    result = sh.evaluate(nn.Identity(), (scores, masks), baseline=Calls(torch.neg))
    assert result.clean.value == pytest.approx(metrics.accuracy_score(Y, X.argmax(1)))
    assert result.mean_iou["clean"].value == pytest.approx(
        metrics.jaccard_score(Y, X.argmax(1), average="macro")
    )
    assert_says_nothing_of_attacks(result)


def test_estimators_agree_with_their_own_scores():
    frame = pd.DataFrame(X.numpy(), columns=list("abc")).mask(lambda rows: rows > 8)
    frame["side"] = pd.Categorical(GROUPS)
    names = np.array(["x", "y", "z"])[Y]
    trees = HistGradientBoostingClassifier(max_iter=5).fit(frame, names)
    result = sh.evaluate(trees, (frame, names), groups="side")
    assert result.clean.value == pytest.approx(trees.score(frame, names))
    assert_says_nothing_of_attacks(result)
    line = LinearRegression().fit(X.numpy(), Y.numpy())
    assert sh.evaluate(line, (X.numpy(), Y.numpy())).clean.value == pytest.approx(
        metrics.mean_absolute_error(Y, line.predict(X.numpy()))
    )


def test_texts_are_scored_as_they_are():
    def model(texts):
        return np.array([[0.1, 0.9] if "good" in text else [0.9, 0.1] for text in texts])

    data = ["a good film", "a bad film", "not good", "dull"], [1, 0, 0, 0]
    result = sh.evaluate(model, data)
    assert (result.clean.value, result.samples["text"].tolist()) == (0.75, data[0])
    assert_says_nothing_of_attacks(result)
    assert sh.evaluate(model, data, effort="quick").robust.value < 0.75


IDS = torch.arange(300) % 3


@pytest.mark.parametrize(
    "data",
    [
        ((X, IDS), Y),
        ({"ids": IDS, "x": X}, Y),
        torch.utils.data.StackDataset(TensorDataset(X, IDS), Y),
        DataLoader(torch.utils.data.StackDataset(x=X, ids=IDS, labels=Y), 64),
    ],
    ids=["tuple", "mapping", "dataset", "loader"],
)
def test_several_inputs_need_no_input_to_be_named(data):
    model = Calls(lambda x, ids: x + 2 * torch.eye(3)[ids])
    assert (
        sh.evaluate(model, data).samples["prediction"].tolist() == model(X, IDS).argmax(1).tolist()
    )


RECORDINGS = [torch.randn(3, 5 + row % 37, generator=RANDOM) / 5 for row in range(60)]
LOUDEST = [int(recording.mean(1).argmax()) for recording in RECORDINGS]


@pytest.mark.parametrize(
    "data",
    [(RECORDINGS, Y[:60]), torch.utils.data.StackDataset(RECORDINGS, Y[:60])],
    ids=["list", "dataset"],
)
def test_samples_of_different_sizes_are_each_scored_unpadded(data):
    result = sh.evaluate(Calls(lambda x: {"logits": x.mean(2).squeeze(), "states": x}), data)
    assert result.samples["prediction"].tolist() == LOUDEST
    assert result.samples["label"].tolist() == Y[:60].tolist()


def test_a_folder_of_recordings_of_different_lengths_is_read(tmp_path):
    for row, (recording, label) in enumerate(zip(RECORDINGS, LOUDEST, strict=True)):
        (folder := tmp_path / str(label)).mkdir(exist_ok=True)
        wavfile.write(folder / f"{row}.wav", 8000, recording.T.numpy())
    result = sh.evaluate(Calls(lambda x: x.mean(2)), tmp_path)
    assert (result.clean.value, result.clean.n) == (1, 60)


def test_a_file_of_amounts_is_read(tmp_path):
    np.savez(tmp_path / "set.npz", x=X, y=NOISY[:, 0])
    result = sh.evaluate(Calls(lambda x: x[:, 0]), tmp_path / "set.npz")
    assert result.clean.value == pytest.approx(float((X - NOISY)[:, 0].abs().mean()))


def test_dependence_on_batch_mates_is_still_found():
    result = sh.evaluate(Calls(lambda x: x - x.mean(0)), (X, Y))
    assert [finding.code for finding in result.diagnostics] == ["batch-dependence"]
    assert_says_nothing_of_attacks(result)
