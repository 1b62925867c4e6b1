"""Adult and COMPAS, in their publishers' formats."""

import pytest

from selfhealing import InputError
from selfhealing.datasets.tables.public import COMPAS, Adult


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFHEALING_DATA", str(tmp_path))

    def write(name, lines):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(lines) + "\n\n")

    return write


def test_adult_keeps_its_published_parts_and_drops_the_full_stops(write):
    rows = [
        f"{age}, ?, 9, 11th, 7, Divorced, Sales, Wife, White, {sex}, 0, 0, 40, Peru, {income}"
        for age, sex, income in [(30, "Male", ">50K"), (40, "Female", "<=50K")] * 2
    ]
    write("adult/adult.data", rows)
    write("adult/adult.test", ["|1x3 Cross validator", *(f"{row}." for row in rows[:2])])
    table = Adult().table()
    assert table.classes == ("<=50K", ">50K")
    assert (table.train.labels.tolist(), table.test.labels.tolist()) == ([1, 0, 1, 0], [1, 0])
    assert table.test.features[:, 0].tolist() == [-1, 1]


def test_compas_is_filtered_and_its_scores_are_no_features(write):
    header = (
        "id,name,sex,age,age_cat,race,juv_fel_count,decile_score,juv_misd_count,juv_other_count,"
        "priors_count,days_b_screening_arrest,c_charge_degree,is_recid,decile_score,score_text,"
        "priors_count,two_year_recid"
    )
    cases = ["0,F,0,1,Low"] * 6 + ["31,F,0,1,Low", ",F,0,1,Low", "0,O,0,1,Low", "0,F,-1,1,Low"]
    rows = [
        f'{row},"a, b",Male,{20 + row},25 - 45,Other,0,1,0,0,{row},{case},{row},{row % 2}'
        for row, case in enumerate([*cases, "0,F,0,1,N/A"])
    ]
    write("compas/compas-scores-two-years.csv", [header, *rows])
    table = COMPAS().table()
    assert sorted([*table.train.ids.tolist(), *table.test.ids.tolist()]) == [2, 3, 4, 5, 6, 7]
    assert not [name for name in table.columns if "score" in name or "recid" in name]


def test_an_error_page_is_not_taken_for_data(write):
    for name in ("adult/adult.data", "compas/compas-scores-two-years.csv"):
        write(name, ["<html>", "Not found"])
    for source in (Adult(), COMPAS()):
        with pytest.raises(InputError, match="is not"):
            source.table()


def test_the_real_adult_has_its_published_counts(real_data):
    real_data("adult")
    table = Adult().table()
    assert table.train.groups.bincount().tolist() == [21790, 10771]
    assert (table.train.labels.sum(), len(table.test), table.test.labels.sum()) == (
        7841,
        16281,
        3846,
    )


def test_the_real_compas_has_its_published_counts(real_data):
    real_data("compas")
    table = COMPAS(group="race").table()
    assert table.groups[:2] == ("African-American", "Caucasian")
    sizes = table.train.groups.bincount() + table.test.groups.bincount()
    assert sizes.tolist() == [3175, 2103, 509, 343, 31, 11]
