import pandas as pd
import pytest

import selfhealing as sh

NAME = r"=SUM(A1) | <i>a_b</i> & \input{x} 5%"


@pytest.mark.slow
def test_tables_keep_names_as_text_and_numbers_whole(project, run, command):
    rows = run("--set", f"defences.0.name='{NAME}'")
    for suffix in ("csv", "md", "tex", "CSV"):
        for _ in range(2):  # an earlier export may be replaced
            assert command("report", project / "out", "--out", project / f"t.{suffix}")[0] == 0
    table = pd.read_csv(project / "t.csv")
    assert table["defence"].tolist() == ["none", f"'{NAME}"]
    assert table["robust.low"].tolist() == pytest.approx([row["robust"]["low"] for row in rows])
    assert (
        r"| =SUM(A1) \| &lt;i>a\_b&lt;/i> &amp; \\input{x} 5% |" in (project / "t.md").read_text()
    )
    assert r"\& \textbackslash{}input\{x\} 5\% &" in (project / "t.tex").read_text()
    (project / "mine.csv").write_text("a,b")
    assert command("report", project / "out", "--out", project / "mine.csv")[0] == 2
    assert (project / "mine.csv").read_text() == "a,b"


@pytest.mark.slow
def test_require_goes_by_the_end_of_the_interval(project, run, command):
    plain, healed = (row["robust"] for row in run())

    def status(bound):
        return command("run", project / "exp.toml", "--out", project / "out", "--require", bound)[0]

    assert status(f"robust >= {healed['low'] - 0.001:.4f}") == 0
    assert status(f"robust>={100 * healed['low'] + 0.1:.2f}%") == 1
    assert status(f"none:robust<={plain['value']:.4f}") == 1
    assert [status(each) for each in ("robust>=60", "robust=1", "robst>=0", "x:clean>=0")] == [
        2
    ] * 4


def test_a_result_shows_as_a_table_in_a_notebook(mlp, digits):
    result = sh.evaluate(mlp, digits.test.take(slice(20)), eps=0)
    assert f"<td>{result.robust}</td>" in result._repr_html_()
