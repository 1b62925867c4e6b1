import copy
import json
from importlib.util import find_spec

import pandas as pd
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from selfhealing._internal.registry.lookup import build
from selfhealing.api.errors import InputError
from selfhealing.api.reader import Reader
from selfhealing.api.text import Texts
from selfhealing.harness.core import stats
from selfhealing.harness.runs.source import locate, read_settings

NLI = ("entailment", "neutral", "contradiction")
REAL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(stats, "_MOST_PAIRS", 3)


def lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def inference(tmp_path, monkeypatch, reviews):
    monkeypatch.setenv("SELFHEALING_DATA", str(tmp_path))
    pairs = [(reviews[0][n], reviews[0][-n], NLI[n % 3]) for n in range(12)]
    rows = [{"sentence1": a, "sentence2": b, "gold_label": label} for a, b, label in pairs]
    for name in ("snli_1.0/snli_1.0_", "multinli_1.0/multinli_1.0_"):
        for part in ("train", "test", "dev_matched"):
            lines(tmp_path / f"{name}{part}.jsonl", [{**rows[0], "gold_label": "-"}, *rows])
    rows = [{"context": a, "hypothesis": b, "label": label[0]} for a, b, label in pairs[:5]]
    for part in ("train", "dev", "test"):
        for number in (1, 2, 3):
            lines(tmp_path / f"anli_v1.0/R{number}/{part}.jsonl", rows)
    return pairs


@pytest.mark.parametrize("name", ["snli", "mnli", "anli"])
def test_publishers_files_are_read(name, inference):
    data = build("dataset", name).texts()
    found = [
        (*text, data.classes[n]) for text, n in zip(data.test.texts, data.test.labels, strict=True)
    ]
    assert found == inference[: 5 if name == "anli" else 12]


def test_anli_is_tested_on_without_its_training_file(inference, tmp_path):
    (tmp_path / "anli_v1.0/R1/train.jsonl").unlink()
    data = build("dataset", "anli").texts()
    assert (len(data.train), data.test.texts) == (0, [pair[:2] for pair in inference[:5]])


def test_a_fixed_set_with_named_labels_may_put_the_model_under_chance(
    saved, reviews, command, tmp_path
):
    texts, labels = reviews
    names = [("positive", "negative")[label] for label in labels]
    for name, column in (("test", labels), ("named", names), ("bare", [1 - n for n in labels])):
        pd.DataFrame({"text": texts, "label": column}).to_csv(tmp_path / f"{name}.csv", index=False)

    def run(name, *options):
        threat = f"threats = [{{data = {{name = 'texts', path = '{name}.csv'}}}}]"
        (file := tmp_path / "exp.toml").write_text(
            f"data = 'test.csv'\nmodel = '{saved}'\ndefences = []\n{threat}"
        )
        return command("run", file, "--out", tmp_path / name, "--json", *options)

    (row,) = json.loads(run("named")[1])["rows"]
    assert (row["robust"]["value"] < 0.1, row["diagnostics"]) == (True, [])
    assert "permuted" in run("bare")[2]
    defence = "defences=[{embedding = {name = 'tucker', variance = 0.99}}]"
    plain, healed = json.loads(run("named", "--set", defence)[1])["rows"]
    assert f"clean accuracy from {plain['clean']['value']:.1%}" in healed["verdict"]


def test_one_file_of_samples_is_divided_only_if_asked(inference, tmp_path):
    (tmp_path / "nli").mkdir()
    frame = pd.DataFrame(inference, columns=["premise", "hypothesis", "label"])
    frame.to_csv(tmp_path / "nli/snli-test.tsv", sep="\t", index=False)
    table = {"name": "nli-samples", "train": "snli-test", "test": "snli-test"}
    data = build("dataset", {**table, "test_share": 0.25}).texts()
    assert len(data.test) == 3
    assert sorted([*data.train.texts, *data.test.texts]) == sorted(p[:2] for p in inference)
    with pytest.raises(InputError, match="test_share"):
        build("dataset", table).texts()


@pytest.mark.parametrize("table", [1, 2, 3, 4, 6, 7, 8])
def test_a_laptops_table_quotes_a_figure_for_each_of_its_cells(table):
    settings = read_settings(locate(f"table-4-{table}"))
    for cells in settings.get("published", {}).values():
        shape = [len(cell.split("/")) for cell in cells]
        assert shape == [1 + len(settings["defences"])] * (1 + len(settings["threats"]))
    assert settings["samples"] >= 300


def test_a_users_csv_gives_the_three_numbers_and_an_escaped_report(
    saved, reviews, command, tmp_path
):
    texts = [f"<b> {text}" for text in reviews[0]]
    names = [("Negative", "Positive")[label] for label in reviews[1]]
    pd.DataFrame({"Review": texts, "Label": names}).to_csv(tmp_path / "mine.csv", sep=";")
    (tmp_path / "exp.toml").write_text(
        f"data = 'mine.csv'\nmodel = '{saved}'\nsamples = 20\ndefences = [{{method = 'subspace'}}]"
    )
    arguments = "run", tmp_path / "exp.toml", "--out", tmp_path / "out", "--json"
    status, shown, stderr = command(*arguments)
    assert status == 0, stderr
    plain, healed = json.loads(shown)["rows"]
    assert (plain["defence"], healed["defence"]) == ("none", "tucker+pid")
    assert healed["oblivious"]["value"] < healed["clean"]["value"]
    assert healed["layers"]["predicted"][0] == pytest.approx(
        healed["layers"]["oblivious"][0], rel=0.2
    )
    page = (tmp_path / "out/report.html").read_text()
    assert "<mark>" in page
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert command(*arguments)[1] == shown


def test_a_csv_is_evaluated_whole_when_nothing_is_fitted(saved, reviews, command, tmp_path):
    frame = pd.DataFrame({"text": reviews[0][:40], "label": list(map(int, reviews[1][:40]))})
    frame.to_csv(tmp_path / "mine.csv", index=False)
    options = ["--model", saved, "--data", tmp_path / "mine.csv", "--out", tmp_path / "out"]
    status, shown, stderr = command(
        "evaluate", *options, "--threat=edits", "--json", "--save-adversarial"
    )
    assert status == 0, stderr
    assert json.loads(shown)["rows"][0]["clean"]["n"] == 40
    assert len(pd.read_json(tmp_path / "out/adversarial/row-0.jsonl", lines=True)) == 40


@pytest.mark.slow
@pytest.mark.parametrize("table", range(1, 9))
def test_the_full_settings_of_a_table_of_chapter_4_run_on_a_tiny_model(
    table, inference, tiny, tokenizer, command, tmp_path
):
    tiny("opt" if table == 5 else "roberta").base_model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    settings = read_settings(locate(f"table-4-{table}"), full=table != 5)
    printed = next(iter(settings.get("published", {}).values()), [])
    toy = ["sweep={}", f"model='{tmp_path / 'model'}'", "trainer={name='lora', epochs=1}"]
    toy += [f"published={{''={json.dumps(printed)}}}"]
    threats = [f"{{label='{n}', attacks=[{{name='edits', queries=2}}]}}" for n in range(4)]
    toy += [f"threats=[{','.join(threats[: len(settings['threats'])])}]"] * (table != 3)
    arguments = [part for each in toy for part in ("--set", each)] + ["--full"] * (table != 5)
    out = tmp_path / "out"
    status, shown, stderr = command(
        "run", f"table-4-{table}", "--samples", 4, "--out", out, "--json", *arguments
    )
    assert status == 0, stderr
    rows = [row for row in json.loads(shown)["rows"] if "union" not in row["threat"]]
    assert len(rows) == len(settings["threats"]) * (1 + len(settings["defences"]))
    assert [row["published"][1] for row in rows if printed] == " / ".join(printed[1:]).split(" / ")[
        : len(rows) * bool(printed)
    ]


@pytest.mark.parametrize("name", ["lora", "lora-at", "freelb"])
def test_trainers_mend_a_model_through_low_rank_updates(name, trained, tokenizer, reviews):
    reader = Reader(copy.deepcopy(trained), tokenizer)
    data = Texts.of([(text,) for text in reviews[0][:64]], torch.tensor(reviews[1][:64]))
    reader.model.classifier.weight.data.zero_()
    trainer = build("trainer", {"name": name, "batch_size": 4, "learning_rate": 0.01, "rank": 2})
    trainer.train(reader, data)
    assert (reader.scores(reader.encode(data.texts)).argmax(1) == data.labels).float().mean() > 0.9
    before, after = trained.state_dict(), reader.model.state_dict()
    assert before.keys() == after.keys()
    key = "distilbert.transformer.layer.0.ffn.lin1.weight"
    assert torch.linalg.matrix_rank(after[key] - before[key], atol=1e-5) == 2


def test_a_saved_adapter_is_merged(saved, tokenizer, tmp_path):
    settings = LoraConfig(target_modules=["v_lin"], task_type="SEQ_CLS", init_lora_weights=False)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
    (adapted := get_peft_model(base, settings).eval()).save_pretrained(tmp_path)
    plugin = build(
        "model", {"name": "huggingface-text", "id": str(saved), "adapter": str(tmp_path)}
    )
    batch = tokenizer(["superb plot"], return_tensors="pt")
    torch.testing.assert_close(
        plugin.reader((), False).model(**batch).logits, adapted(**batch).logits
    )


def test_a_model_without_a_head_needs_a_trainer(tiny, tokenizer, inference, command, tmp_path):
    tiny("bert").base_model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "exp.toml").write_text("data = 'snli'\nmodel = 'model'")
    status, _, stderr = command("run", tmp_path / "exp.toml", "--out", tmp_path / "out")
    assert (status, 'add trainer = "lora"' in stderr) == (2, True)


@pytest.mark.skipif(find_spec("datasets") is None, reason="needs datasets")
def test_a_hugging_face_data_set_keeps_its_label_names(tmp_path):
    import datasets

    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["Yes", "No"])}
    rows = {"text": ["a", "b", "c"], "label": [1, -1, 0]}
    for part in ("train", "test"):
        datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(
            tmp_path / f"{part}.parquet"
        )
    data = build("dataset", {"name": "huggingface-texts", "id": str(tmp_path)}).texts()
    assert (data.classes, data.test.texts, data.test.labels.tolist()) == (
        ("yes", "no"),
        [("a",), ("c",)],
        [1, 0],
    )


@pytest.mark.slow
def test_sst2_on_the_real_model(real_data, command, tmp_path):
    real_data("sst2")
    small = "--samples", 12, "--set", "fit_samples=100", "--set", "threats.0.queries=12"
    status, shown, stderr = command("run", "sst2", *small, "--out", tmp_path / "out", "--json")
    assert status == 0, stderr
    plain, healed = json.loads(shown)["rows"]
    assert min(plain["clean"]["value"], healed["clean"]["value"]) >= 0.75
    assert plain["robust"]["value"] < plain["clean"]["value"]
