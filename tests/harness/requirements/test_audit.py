import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn import metrics as fair
from sklearn import metrics
from torch.overrides import TorchFunctionMode

import selfhealing as sh
from selfhealing.api.requirements import Requirement

RANDOM = np.random.default_rng(0)
GROUPS = pd.DataFrame({"sex": RANDOM.choice(["f", "m"], 4000)})
GROUPS["region"] = RANDOM.choice(["EU", "NA"], 4000, p=[0.7, 0.3])
TRUTH = RANDOM.integers(2, size=4000)
SAID = (RANDOM.random(4000) < 0.2 + 0.5 * TRUTH + 0.2 * (GROUPS["sex"] == "m")).to_numpy(int)
NAMES = np.array(["denied", "approved"])
TABLE = GROUPS.assign(label=NAMES[TRUTH], prediction=NAMES[SAID])


def parity(level, **options):
    return [{"name": "demographic-parity", "level": level, **options}]


def test_its_figures_are_metric_frames():
    wanted = {
        "selection rate": fair.selection_rate,
        "error rate": metrics.zero_one_loss,
        "true positive rate": fair.true_positive_rate,
        "false positive rate": fair.false_positive_rate,
        "precision": metrics.precision_score,
    }
    frame = partial(fair.MetricFrame, sensitive_features=GROUPS)
    theirs = frame(metrics=wanted, y_true=TRUTH, y_pred=SAID)
    ours = sh.audit(
        NAMES[TRUTH], NAMES[SAID], GROUPS, parity(0.1, pairwise=True), positive="approved"
    )
    assert list(ours.by_group.index) == [" & ".join(each) for each in theirs.by_group.index]
    for read in (
        lambda x: x.by_group,
        lambda x: x.overall,
        lambda x: x.difference(),
        lambda x: x.ratio(),
    ):
        assert read(ours).to_numpy() == pytest.approx(read(theirs).to_numpy())
    widest = max(each.held_out.value for each in ours.requirements)
    assert widest == pytest.approx(
        fair.demographic_parity_difference(TRUTH, SAID, sensitive_features=GROUPS)
    )
    amounts = RANDOM.normal(size=(2, 4000))
    wanted = {
        "absolute error": metrics.mean_absolute_error,
        "squared error": metrics.mean_squared_error,
    }
    theirs = frame(metrics=wanted, y_true=amounts[0], y_pred=amounts[1]).by_group
    assert sh.audit(*amounts, GROUPS).by_group[list(wanted)].to_numpy() == pytest.approx(theirs)


@pytest.mark.parametrize(
    ("wanted", "status"),
    [
        (parity(0.15), "met"),  # each sex is 0.1 from everyone
        (parity(0.1), "undecided"),
        (parity(0.05), "not met"),
        (parity(0.15, pairwise=True), "not met"),
        ([{"name": "four-fifths", "level": 0.6}], "met"),  # 0.45 / 0.65 = 0.69
        (["four-fifths"], "not met"),
        ([{"name": "equalized-odds", "level": 0.15}], "met"),
        ([{"name": "precision", "level": 0.7}], "met"),  # 0.8 / 1.1 = 0.73
        ([{"name": "recall", "level": 0.85}], "not met"),
        ([{"name": "group-loss", "level": 0.28}], "met"),  # a quarter of each sex is wrong
    ],
)
def test_the_verdict_agrees_with_the_population(wanted, status):
    found = sh.audit(TRUTH, SAID == 1, GROUPS["sex"], wanted, independent=True)
    assert (found.status, found.met) == (status, status == "met")


def test_a_rate_among_no_rows_is_undecided():
    found = sh.audit(TRUTH, 0 * SAID, None, [{"name": "precision", "level": 0.5}])
    assert found.status == "undecided"
    assert np.isnan(found.overall["precision"])
    json.dumps(found.summary(), allow_nan=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TRUTH, SAID[1:]), "one value for each of 3,999 rows"),
        ((TRUTH, SAID * 0.9), "y_pred holds scores"),
        ((NAMES[TRUTH], SAID), "unknown class in y_pred"),
        ((TRUTH, [None, *SAID[1:]]), "y_pred is empty in 1 rows, first in 0"),
        ((TRUTH, SAID, np.arange(4000)), "over 1,000 groups"),
        ((TRUTH, SAID, None, [{"name": "smoothness", "level": 1}]), "smoothness runs a model"),
        ((None, SAID, GROUPS, [{"name": "equalised-odds", "level": 1}]), "needs a label"),
        (([], []), "no rows"),
    ],
)
def test_wrong_input_is_refused(arguments, message):
    with pytest.raises(sh.InputError, match=message):
        sh.audit(*arguments)


def test_the_command_exits_by_the_verdict_and_keeps_names_as_text(command, tmp_path):
    table = TABLE.replace({"sex": {"f": "<script>$f$"}})
    table.loc[::2, "prediction"] = table["prediction"].str.upper() + " "
    table.to_csv(file := tmp_path / "said.csv", sep=";", index=False)
    audit = partial(command, "audit", file, "--positive", "approved", "--group", "sex")
    status, out, _ = audit("--require", "demographic-parity=0.15")
    assert (status, "may be copies" in " ".join(out.split())) == (1, True)
    audit = partial(audit, "--independent")
    status, out, _ = audit("--require", "demographic-parity=0.15", "--out", tmp_path / "a.html")
    assert (status, "Every requirement is met on new rows" in out) == (0, True)
    page = (tmp_path / "a.html").read_text("utf-8")
    assert ("<script>" in page, page.count("<img")) == (False, 3)
    assert audit("--require", "demographic-parity=0.1")[0] == 1
    status, out, _ = audit("--require", "demographic-parity=0.15,pairwise=true", "--json")
    assert (status, json.loads(out)["status"]) == (1, "not met")
    assert audit("--require", "demographic-party=0.1")[0] == 2


def test_the_command_tells_rows_apart_by_the_files_other_columns(command, tmp_path):
    table, file = (
        TABLE.assign(income=np.random.default_rng(0).normal(size=4000)),
        tmp_path / "a.csv",
    )
    for rows, status in ((table, 0), (pd.concat([table] * 5), 1)):
        rows.assign(number=range(len(rows))).to_csv(file, index=False)
        options = "--group", "sex", "--require", "demographic-parity=0.15"
        assert command("audit", file, *options)[0] == status


def test_na_is_a_region_beside_eu_and_is_missing_beside_words(command, tmp_path):
    TABLE.to_csv(file := tmp_path / "said.csv", index=False)
    _, out, _ = command("audit", file, "--group", "region", "--json")
    assert json.loads(out)["rows"] == GROUPS["region"].value_counts().to_dict()
    TABLE.replace("EU", "Europe").to_csv(file, index=False)
    status, _, err = command("audit", file, "--group", "region")
    assert status == 2
    assert "'region' is empty in" in err


def test_a_stray_label_and_a_row_of_totals_are_named(command, tmp_path):
    found = sh.audit(["<b>denied</b>", *NAMES[TRUTH[1:]]], NAMES[SAID])
    assert "Never predicted, of the classes in y_true: '<b>denied</b>'" in found.verdict
    (file := tmp_path / "said.csv").write_text("sex,label,prediction\nf,1.5,2\nTotal,1.5,2\n")
    assert "row 3 is a total" in command("audit", file, "--group", "sex")[2]


def test_series_in_different_orders_are_refused():
    table = TABLE.sample(frac=1, random_state=0)
    with pytest.raises(sh.InputError, match="y_true and groups differ in order"):
        sh.audit(table["label"], table["prediction"], TABLE["sex"], parity(0.05))
    part = table[:3000]  # beside a fresh index, only position can be meant
    said = pd.Series(part["prediction"].to_numpy())
    assert sh.audit(part["label"], said, part["sex"], parity(0.05)).status == "not met"


@pytest.mark.parametrize("positive", [None, "low"])
def test_parity_binds_every_class_and_names_the_worst(positive):
    groups, rows = np.repeat(["a", "b"], 3000), np.array([900, 1500, 600, 0, 900, 600, 1000, 500])
    said = np.repeat(["low", "middle", "high", "top"] * 2, rows)
    found = sh.audit(said, said, groups, parity(0.05), positive=positive)
    assert found["'top' rate of b, above"].held_out.value == pytest.approx(250 / 3000)
    assert found.verdict.startswith("Not met on new rows, with 95% confidence: 'middle' rate of")
    assert sh.audit(said, said, groups, parity(0.05, classes=["low"]), independent=True).met


def test_a_group_with_no_positives_has_no_precision():
    found = sh.audit(TRUTH, SAID * (GROUPS["sex"] == "m"), GROUPS["sex"])
    assert np.isnan([found.difference()["precision"], found.ratio()["precision"]]).all()
    assert "The precision of 'f' is undefined" in repr(found)


def test_no_array_grows_with_rows_times_groups():
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            made = function(*args, **(kwargs or {}))
            if isinstance(made, torch.Tensor):
                self.size = max(self.size, made.numel())
            return made

    groups, said = np.arange(30_000) % 30, np.arange(30_000) // 30 % 2
    with Largest() as largest:
        sh.audit(said, said, groups, [*parity(0.1, pairwise=True), {"name": "four-fifths"}])
    assert largest.size <= 2 * len(said)


def test_an_id_counts_once(command, tmp_path):
    said, groups = np.tile([0, 0, 1, 1], 2000), np.tile(["a", "b"], 4000)
    table = pd.DataFrame({"prediction": said, "g": groups, "who": np.arange(8000) % 40})
    assert sh.audit(None, said, groups, parity(0.05), independent=True).met
    table.to_csv(file := tmp_path / "said.csv", index=False)
    options = ["--label", "", "--group", "g", "--require", "demographic-parity=0.05", "--json"]
    found = json.loads(command("audit", file, "--id", "who", *options)[1])
    assert (found["status"], found["rows"]) == ("undecided", {"a": 20, "b": 20})


@pytest.mark.filterwarnings("ignore:the earlier")
def test_a_page_replaces_nothing_unless_asked(command, tmp_path):
    TABLE[:50].to_csv(file := tmp_path / "said.csv", index=False)
    (page := tmp_path / "index.html").write_text("mine")
    assert (command("audit", file, "--out", page)[0], page.read_text()) == (2, "mine")
    assert command("audit", file, "--out", page, "--overwrite")[0] == 0
    first = page.read_bytes()
    assert command("audit", file, "--out", page, "--group", "sex")[0] == 0
    assert (tmp_path / "index.1.html").read_bytes() == first != page.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        ["--sheet", "a"],
        ["--overwrite"],
        ["--empty-groups", "drop"],
        ["--regression", "--positive", "1"],
    ],
)
def test_the_command_refuses_an_option_that_would_do_nothing(command, tmp_path, options):
    TABLE[:50].to_csv(file := tmp_path / "said.csv", index=False)
    status, _, stderr = command("audit", file, *options)
    assert (status, stderr.count("\n")) == (2, 1)


class SaysYes:
    """A constraint from outside the package, which declares nothing."""

    def requirement(self, task):
        return Requirement(("rate of yes",), 0.5, lambda batch: batch.scores[:, 1])


class SaysYesFromPredictions(SaysYes):
    from_predictions = True


def test_a_users_constraint_is_audited_once_it_declares_that_predictions_suffice():
    said, groups = np.arange(400) % 4 == 0, np.arange(400) % 3
    with pytest.raises(sh.InputError, match="an audit has only predictions"):
        sh.audit(said, said, groups, [SaysYes()], independent=True)
    result = sh.audit(said, said, groups, [SaysYesFromPredictions()], independent=True)
    assert (result.met, result["rate of yes"].held_out.value) == (True, 0.25)
