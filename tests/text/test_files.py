import json

import pandas as pd
import pytest

import selfhealing as sh
from selfhealing.harness.registry import build

TEXTS = ['"Quite" good, I say; yes', "NA", "007", "", "café\nau lait"]
LABELS = ["pos", "neg", "pos", "neg", "pos"]
FRAME = pd.DataFrame({"id": range(5), "text": TEXTS, "label": LABELS})
LOUD = FRAME.rename(columns=str.upper).assign(LABEL=[f" {each.upper()}" for each in LABELS])
SAVED = {
    "plain.csv": lambda path: FRAME.to_csv(path, index=False),
    "excel.CSV": lambda path: LOUD.to_csv(
        path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "titled.csv": lambda path: path.write_text(
        "My reviews\n\n" + FRAME.to_csv(index=False) + "\n,,\n"
    ),
    "quoted.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "book.xlsx": lambda path: LOUD.to_excel(path, startrow=2, index=False),
    "table.parquet": FRAME.to_parquet,
    "lines.JSONL": lambda path: path.write_text(
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, LOUD.to_dict("records")))
    ),
}


def read(path, **options):
    data = build("dataset", {"name": "texts", "path": path, "test": path, **options}).texts()
    return [text for (text,) in data.test.texts], [data.classes[n] for n in data.test.labels]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_texts(name, tmp_path):
    SAVED[name](tmp_path / name)
    assert read(tmp_path / name) == (TEXTS, LABELS)


@pytest.mark.parametrize("texts", [['"a start', "b", 'an end"'], ['"a" b', "c", "d"]])
def test_quotes_in_a_tsv_file_that_quotes_nothing_are_text(texts, tmp_path):
    (tmp_path / "glue.tsv").write_text("sentence\tlabel\n" + "".join(f"{t}\t1\n" for t in texts))
    assert read(tmp_path / "glue.tsv") == (texts, ["1"] * 3)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label\na,1\nb,\n", "1 rows have no label, starting with rows 3"),
        ("a.csv", "title,body,label\na,b,1\n", "Name one or two of title, body, label as `text`"),
        ("a.csv", "good,1\nbad,0\n", "no column is called label"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\nwell, then,1\n", "row 2 has more cells"),
        ("a.jsonl", '{"text": "a", "label": 1}\n[1]\n', "line 2 is no JSON object"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "starting with rows 2"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(sh.InputError, match=cause):
        read(tmp_path / name)
