import json
import sys
from types import SimpleNamespace

import pandas as pd
import pytest

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.datasets.texts.own import HubTexts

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


def test_a_hub_sets_held_out_split_is_used_or_asked_for(monkeypatch):
    def split(*texts):
        frame = pd.DataFrame({"text": texts, "label": ["a", "b"]})
        return SimpleNamespace(features={}, to_pandas=lambda: frame)

    splits = {"train": split("t1", "t2"), "validation_matched": split("m1", "m2")}
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=lambda *_: splits))
    assert HubTexts(id="mnli").texts().test.texts == [("m1",), ("m2",)]
    splits["validation_mismatched"] = split("x1", "x2")
    with pytest.raises(sh.InputError, match="validation_matched, validation_mismatched as `test`"):
        HubTexts(id="mnli").texts()
    assert HubTexts(id="mnli", test="validation_mismatched").texts().test.texts[0] == ("x1",)


@pytest.mark.parametrize("folder", ["sst2/SST-2", "SST-2", "sst2"])
def test_glues_archive_is_found_wherever_it_was_unpacked(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SELFHEALING_DATA", str(tmp_path))
    (tmp_path / folder).mkdir(parents=True)
    for part in ("train", "dev"):
        (tmp_path / folder / f"{part}.tsv").write_text(f"sentence\tlabel\n{part} \t1\nbad \t0\n")
    assert build("dataset", "sst2").texts().test.texts == [("dev",), ("bad",)]


@pytest.mark.parametrize("closing", ['12" pizza', 'pizza of 12"'])
@pytest.mark.parametrize("row", ["{text},{label}", "{label};{text}", "{text},{label},note"])
def test_a_stray_quote_never_swallows_rows(row, closing, tmp_path):
    texts = ["text", "fine", '"Best ever', "dull", "good", closing, "poor"]
    labels = ["label", *["pos", "neg"] * 3]
    lines = [row.format(text=text, label=label) for text, label in zip(texts, labels, strict=True)]
    (tmp_path / "a.csv").write_text("\n".join(lines) + "\n")
    with pytest.raises(sh.InputError, match="a quote on line 3"):
        read(tmp_path / "a.csv", text="text")


def test_a_closing_mark_makes_no_class_and_a_null_is_no_text(tmp_path):
    labels = ["positive", "positive.", "Negative!", "'negative'"]
    rows = [{"text": "a", "label": label} for label in labels]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(path)[1] == ["positive", "positive", "negative", "negative"]
    rows[2]["text"] = None
    path.write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for each in (path, tmp_path / "a.parquet"):
        with pytest.raises(sh.InputError, match="null text, starting with rows 3"):
            read(each)
