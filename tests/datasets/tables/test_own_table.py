"""Users' tables, as they are really saved."""

import numpy as np
import pandas as pd
import pytest
import torch

from selfhealing import InputError
from selfhealing.datasets import frames as files
from selfhealing.datasets.tables.own import OwnTable

PEOPLE = pd.DataFrame(
    {
        "income": [1200.5 + 310.25 * row for row in range(30)],
        "age": [20 + row * 7 % 40 for row in range(30)],
        "job": ["café", "shop", "farm"] * 10,
        "paid": [0, 1] * 15,
        "sex": ["F"] * 10 + ["M"] * 20,
    }
)
CLEAN = PEOPLE.to_csv(index=False, lineterminator="\n")
EUROPEAN = PEOPLE.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")


@pytest.fixture
def read(tmp_path):
    def read(content, name="people.csv", **options):
        path = tmp_path / name
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return OwnTable(path=path, **{"label": "paid", "group": "sex", **options}).table()

    return read


def assert_same(found, expected):
    for part in ("train", "test"):
        for field in ("features", "labels", "groups"):
            assert torch.equal(*(getattr(getattr(t, part), field) for t in (found, expected)))


def test_a_clean_table_gives_its_features_labels_and_groups(read):
    table = read(CLEAN)
    assert table.columns == ("income", "age", "job=café", "job=farm", "job=shop")
    assert (table.classes, table.groups) == (("0", "1"), ("M", "F"))
    assert table.test.groups.bincount().tolist() == [4, 2]
    assert sorted([*table.train.ids.tolist(), *table.test.ids.tolist()]) == list(range(2, 32))
    rows = PEOPLE.iloc[table.train.ids - 2]
    assert table.train.labels.tolist() == rows["paid"].tolist()
    scaled = (rows["age"] - rows["age"].mean()) / rows["age"].std(ddof=0)
    assert table.train.features[:, 1].tolist() == pytest.approx(scaled.tolist(), abs=1e-6)
    assert table.train.features[:, 4].tolist() == (rows["job"] == "shop").tolist()


SAVED = {
    "semicolons and decimal commas": EUROPEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Customers, 2024\n\n" + CLEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("M\n", "M\n\n,,,,\n"),
    "upper case": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "index column": PEOPLE.to_csv(),
    "repeated header": CLEAN + CLEAN.splitlines()[0],
    "float labels": PEOPLE.astype({"paid": float}),
    "money": PEOPLE.assign(income=PEOPLE["income"].map("${:,.2f}".format)),
    "mixed case": PEOPLE.assign(sex=["f", "F "] * 5 + ["M"] * 20),
}


@pytest.mark.parametrize("how", SAVED)
def test_other_ways_of_saving_give_the_same_table(read, how):
    assert_same(read(SAVED[how], "PEOPLE.CSV"), read(CLEAN))


def test_excel_and_parquet_give_the_same_table(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "people.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="About")
        PEOPLE.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    (tmp_path / "people.xlsx").rename(tmp_path / "people.XLSX")
    PEOPLE.astype({"job": "category", "age": "Int64"}).to_parquet(tmp_path / "people.parquet")
    assert_same(read(None, "people.XLSX"), read(CLEAN))
    assert_same(read(None, "people.parquet"), read(CLEAN))


def test_another_encoding_is_named_not_guessed(read):
    with pytest.raises(InputError, match=r"not utf-8 text.*set `encoding`"):
        read(CLEAN.encode("cp1252"))
    assert_same(read(CLEAN.encode("cp1252"), encoding="cp1252"), read(CLEAN))


def test_an_ambiguous_number_needs_the_decimal_mark(read):
    amounts = [f"{1 + row},{100 + row}" for row in range(29)] + ["7"]
    text = PEOPLE.assign(income=amounts).to_csv(index=False, sep=";")
    with pytest.raises(InputError, match="row 2 has '1,100', which can be read in two ways"):
        read(text)
    small, large = (read(text, decimal=mark).encoding.columns[0].mean for mark in ",.")
    assert small < 30 < 1000 < large


@pytest.mark.parametrize("spelling", ["({})", "{}-", "−{}", "-{} €"])
def test_negative_amounts_keep_their_sign(read, spelling):
    written = PEOPLE.assign(age=PEOPLE["age"].map(spelling.format))
    assert_same(read(written), read(PEOPLE.assign(age=-PEOPLE["age"])))


def test_test_rows_leave_no_trace_in_the_encoding(read):
    table, changed = read(CLEAN), PEOPLE.copy()
    changed.loc[(table.test.ids - 2).tolist(), ["income", "job"]] = [1e9, "pilot"]
    other = read(changed)
    assert other.encoding == table.encoding
    assert not other.test.features[:, 2:].any()


def test_missing_values_take_the_training_median_or_their_own_category(read):
    row = int(read(CLEAN).train.ids[0]) - 2
    gaps = PEOPLE.astype({"age": object})
    gaps.loc[row, "age"], gaps.loc[:5, "job"] = "N/A", "?"
    table = read(gaps)
    assert table.encoding.columns[1].fill == np.median(
        PEOPLE["age"][table.train.ids[1:].numpy() - 2]
    )
    assert table.train.features.isfinite().all()
    assert "job=" in table.columns


def test_empty_groups_are_refused_dropped_or_kept(read):
    gaps = PEOPLE.copy()
    gaps.loc[[3, 11, 12], "sex"] = ["", " ", None]
    with pytest.raises(InputError, match="'sex' is empty in 3 rows, first in rows 5, 13, 14"):
        read(gaps)
    dropped, kept = (read(gaps, empty_groups=action) for action in ("drop", "keep"))
    assert (len(dropped.train) + len(dropped.test), dropped.groups) == (27, ("M", "F"))
    assert (len(kept.train) + len(kept.test), kept.groups) == (30, ("M", "F", "(empty)"))


def test_features_can_be_chosen_by_name(read):
    table = read(CLEAN, ignore=["Income", "job"], group_is_feature=True)
    assert table.columns == ("age", "sex=f", "sex=m")
    coded = read(PEOPLE.assign(age=[1, 2] * 15), features=["age"], categorical=["age"])
    assert coded.columns == ("age=1", "age=2")
    assert read(PEOPLE.assign(name=[f"p{row}" for row in range(30)])).columns[-1] == "job=shop"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "no such file"),
        ("", {}, "it is empty"),
        (CLEAN.splitlines()[0], {}, "no rows"),
        (CLEAN, {"group": "gender"}, "unknown column 'gender': choose from income, age"),
        (CLEAN, {"group": "paid"}, "both the label and the group"),
        (CLEAN, {"features": ["paid"]}, "can't be one of the features"),
        (CLEAN.replace("age", "Income"), {}, "2 columns are named"),
        (CLEAN.replace(",27,", ",27 years,"), {}, "row 3 has '27 years'"),
        (CLEAN.replace("1510.75", "1,510.75"), {}, "row 3 has more cells"),
        (CLEAN + "99,,,,\n", {}, "'paid' is empty in row 32"),
        (PEOPLE.assign(paid="yes"), {}, "only 'yes'"),
        (PEOPLE.assign(sex=["X"] + ["M"] * 29), {}, "'X' has too few rows"),
        (PEOPLE[["paid", "sex"]], {}, "no column is left"),
        (CLEAN, {"name": "people.xlsx"}, "can't be read"),
        (CLEAN, {"name": "people.parquet"}, "can't be read"),
        (CLEAN, {"name": "people.xls"}, "save the table as"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_fault_is_named_in_one_line(read, content, options, message):
    with pytest.raises(InputError, match=message) as raised:
        read(content, **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_CELLS"])
def test_a_file_past_a_limit_is_refused(read, tmp_path, monkeypatch, suffix, limit):
    many, path = pd.concat([PEOPLE] * 4), tmp_path / f"many.{suffix}"
    getattr(many, f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
    unpacked_only = path.stat().st_size if suffix == "xlsx" else 100
    monkeypatch.setattr(files, limit, unpacked_only if limit == "MOST_BYTES" else 100)
    with pytest.raises(InputError, match="the limit"):
        read(None, path.name)
