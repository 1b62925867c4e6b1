"""No file that users share holds one of their rows, cells or texts.

The data is planted with strings and numbers that occur nowhere else. Each file is then taken apart:
its bytes, its archive's members, its tensors, and whatever is packed inside those.
"""

import io
import json
import pickle
import re
import string
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.numpy import load
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import selfhealing as sh

pytestmark = pytest.mark.filterwarnings("ignore:Undecided", "ignore:Not met")
STORED = Path(__file__).parent / "stored/format-1/correction"
PARITY = [{"name": "demographic-parity", "level": 0.2}]
ROWS, MARK = 301, "zqx"
"""An odd number of rows has a median that is a cell. Every planted string starts with the mark."""
NUMBERS = ["income", "debt"]


def planted_table(seed=0):
    """Names that stand once or twice, amounts with gaps, and notes that name their person."""
    random = np.random.default_rng(seed)
    names = [MARK + "".join(random.choice([*string.ascii_lowercase], 6)) for _ in range(ROWS)]
    names[1::10] = names[::10][: len(names[1::10])]
    table = pd.DataFrame(random.normal(700, 90, (ROWS, 2)).astype("f").astype("d"), columns=NUMBERS)
    labels = (table["income"] + random.normal(0, 40, ROWS) > 700).to_numpy(int)
    words = np.array(["poor", "good"])[labels ^ (random.random(ROWS) < 0.2)]
    return table.assign(
        name=names,
        ward=pd.Categorical(random.choice([MARK + "east", MARK + "west"], ROWS)),
        account=random.integers(10**8, 10**9, ROWS),
        bonus=np.r_[5318.0087890625, [np.nan] * (ROWS - 1)],
        job=random.choice(["clerk", "nurse"], ROWS),
        sex=random.choice(["f", "m"], ROWS),
        note=[f"{name} has {word} credit" for name, word in zip(names, words, strict=True)],
    ), labels


TABLE, LABELS = planted_table()
CELLS = np.r_[TABLE[[*NUMBERS, "account"]].to_numpy().ravel(), TABLE["bonus"][0]]
X = torch.tensor(TABLE[NUMBERS].to_numpy(), dtype=torch.float32)


def contents(content):
    """Yield `content`, and the bytes of all that is packed inside it."""
    yield content
    inner = []
    with suppress(SafetensorError):
        inner += [tensor.tobytes() for tensor in load(content).values()]
    with suppress(zlib.error):
        inner.append(zlib.decompress(content))
    if content.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        inner += [archive.read(name) for name in archive.namelist()]
    if content.startswith(b"PAR1"):
        frame = pd.read_parquet(io.BytesIO(content))
        levels = [list(frame[name].cat.categories) for name in frame.select_dtypes("category")]
        inner.append((frame.to_csv() + json.dumps(levels)).encode())
    for part in inner:
        yield from contents(part)


def leaks(path):
    """List the planted strings and numbers in a file, whether as text or in binary."""
    found = set()
    for content in contents(path.read_bytes()):
        found |= set(re.findall(MARK.encode() + b"[a-z]{4}", content.lower()))
        numbers = [np.array(re.findall(rb"\d+\.\d{3,}|\d{9}\b", content), float)]
        for kind, size in (("<f4", 4), ("<f8", 8), ("<i8", 8)):
            shifted = (content[start:] for start in range(size))
            numbers += [np.frombuffer(part, kind, len(part) // size) for part in shifted]
        with np.errstate(invalid="ignore"):
            found |= set(CELLS[np.isin(CELLS, np.concatenate(numbers))])
    return sorted(map(str, found))


def pipeline(last, *steps):
    steps = steps or [(OneHotEncoder(), ["job"])]
    return make_pipeline(make_column_transformer(*steps, ("passthrough", NUMBERS)), last)


def tree():
    return DecisionTreeClassifier(max_depth=3, random_state=0)


def text_model():
    return make_pipeline(CountVectorizer(), LogisticRegression())


def name_lengths(frame):
    """Refuses any name that isn't real, as a parser of addresses would."""
    assert frame["name"].str.startswith(MARK).all()
    return frame[["name"]].map(len)


ESTIMATORS = {
    "own": (None, TABLE.drop(columns="ward")),
    "pipeline": (pipeline(tree()), TABLE),
    "reads names": (pipeline(tree(), (OneHotEncoder(handle_unknown="ignore"), ["name"])), TABLE),
    "reads notes": (pipeline(LogisticRegression(), (CountVectorizer(), "note")), TABLE),
    "parses names": (pipeline(tree(), (FunctionTransformer(name_lengths), ["name"])), TABLE),
    "categories": (
        HistGradientBoostingClassifier(max_iter=3),
        TABLE[[*NUMBERS, "name"]].assign(name=pd.Categorical([*TABLE["name"][:99], *"ab" * 101])),
    ),
    "texts": (text_model(), list(TABLE["note"])),
    "array": (tree(), TABLE[NUMBERS].to_numpy()),
    "sparse": (tree(), sparse.csr_array(TABLE[NUMBERS].to_numpy())),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_saved_classifier_holds_no_cell_and_knows_its_estimator(name, tmp_path):
    estimator, rows = ESTIMATORS[name]
    model = sh.ConstrainedClassifier(PARITY, estimator=estimator, epochs=2)
    model.fit(rows, LABELS, sensitive_features=TABLE["sex"]).save(path := tmp_path / "saved")
    assert leaks(path) == []
    fitted = estimator and pickle.loads(pickle.dumps(model.estimator_))
    assert (sh.load_models(path, fitted).predict_proba(rows) == model.predict_proba(rows)).all()
    if estimator is not None:
        other = clone(estimator).fit(rows, LABELS)
        with pytest.raises(sh.InputError, match="isn't the estimator"):
            sh.load_models(path, other)


@pytest.mark.parametrize("estimator", [None, pipeline(LinearRegression())])
def test_a_saved_regressor_names_nobody_whose_rows_were_repeated(estimator, tmp_path):
    rows = TABLE.drop(columns="ward").iloc[np.arange(6 * ROWS) % ROWS]
    sh.ConstrainedRegressor(estimator=estimator).fit(rows, rows["debt"]).save(tmp_path / "saved")
    assert leaks(tmp_path / "saved") == []


def test_a_column_that_the_estimator_drops_sways_no_decision():
    model = sh.ConstrainedClassifier(PARITY, groups="sex", estimator=pipeline(tree()), epochs=2)
    model.fit(TABLE.assign(twin=TABLE["sex"]), LABELS)
    as_women, as_men = (model.predict_proba(TABLE.assign(twin=sex)) for sex in "fm")
    assert (as_women == as_men).all()


@pytest.mark.parametrize("kind", ["requirements", "retention"])
def test_a_runs_models_hold_no_cell_and_its_page_says_what_the_rest_holds(kind, command, tmp_path):
    rows = TABLE[[*NUMBERS, "job", "sex"]].assign(
        y=LABELS, name=TABLE["name"] + TABLE.index.astype(str)
    )
    rows.loc[::50, "debt"] = np.nan
    rows.to_csv(tmp_path / "t.csv", index=False)
    settings = {
        "requirements": "requirements = ['four-fifths']\ntraining = {epochs = 1}\npenalties = []",
        "retention": "policies = 'erm'\nseeds = 2\nhorizon = 2\nsteps = 2\nyardstick = false",
    }
    data = "data = { name = 'table', path = 't.csv', label = 'y', group = 'sex' }"
    (tmp_path / "t.toml").write_text(f"kind = '{kind}'\n{data}\n{settings[kind]}")
    assert command("run", tmp_path / "t.toml", "--out", tmp_path / "run")[0] == 0
    files = sorted((tmp_path / "run/models").iterdir())
    assert files
    assert [leak for file in files for leak in leaks(file)] == []
    assert "holds samples of its data" in (tmp_path / "run/report.html").read_text("utf-8")


def table_network():
    model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].weight.data /= 1000
    return model


CONTROLLERS = {
    "default": {},
    "subspace": {"embedding": {"name": "pca", "rank": 2}},
    "threat": {"threat": {"eps": 1}, "bounds": None, "trainer": {"epochs": 1}},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CONTROLLERS)
def test_a_saved_controller_holds_no_sample(name, tmp_path):
    model = table_network()
    one_by_one = DataLoader(TensorDataset(X, model(X).argmax(1)), batch_size=1)
    sh.save(sh.heal(model, one_by_one, **CONTROLLERS[name]), tmp_path / "saved")
    assert leaks(tmp_path / "saved") == []


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_holds_neither_its_example_nor_a_path(suffix, tmp_path):
    if suffix == "onnx":
        pytest.importorskip("onnxscript")
    healed = sh.heal(table_network(), (X, LABELS), **CONTROLLERS["subspace"])
    sh.export(healed, path := tmp_path / f"healed.{suffix}", X[:4])
    assert leaks(path) == []
    folders = [str(Path(module.__file__).parent).encode() for module in (sh, torch)]
    assert not any(folder in part for part in contents(path.read_bytes()) for folder in folders)


def test_a_checkpoint_holds_no_sample(tmp_path):
    def interrupting(scores, labels):
        if any(tmp_path.iterdir()):
            raise KeyboardInterrupt
        return nn.functional.cross_entropy(scores, labels, reduction="none")

    with pytest.raises(KeyboardInterrupt):
        sh.train(table_network(), (X, LABELS), loss=interrupting, checkpoint=tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files
    assert [leak for file in files for leak in leaks(file)] == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_text_controller_keeps_common_words_and_no_name(tmp_path):
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "good", "poor", *letters])}
    pieces = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    pieces.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces,
        pad_token="[PAD]",
        model_input_names=["input_ids", "attention_mask"],
    )
    sizes = {"dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8, "vocab_size": len(vocabulary)}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    texts, labels = list(TABLE["note"][:40]) * 5, list(LABELS[:40]) * 5
    options = {"threat": "edits", "trainer": {"samples": 8}, "tokenizer": tokenizer}
    sh.save(sh.heal(model, (texts, labels), **options), path := tmp_path / "saved")
    assert leaks(path) == []
    assert any(b'"credit"' in part for part in contents(path.read_bytes()))


def stored_estimator(name):
    """The estimator of a stored correction. Its weights are set, so no solver can change them."""
    if name == "table":
        estimator, weights = pipeline(LogisticRegression()), [0.3, -0.3, 0.04, -0.04]
    else:
        estimator, weights = text_model(), [2.0, -2.0]
        estimator[0].vocabulary = ["good", "poor"]
    rows = pd.read_csv(STORED / "rows.csv")
    rows = rows if name == "table" else list(rows["note"])
    estimator.fit(rows, np.arange(len(rows)) % 2)
    estimator[-1].coef_, estimator[-1].intercept_ = np.array([weights]), np.zeros(1)
    return estimator, rows


@pytest.mark.parametrize("name", ["table", "texts"])
def test_a_released_correction_opens_and_is_saved_again_without_its_rows(name, tmp_path):
    (estimator, rows), old = stored_estimator(name), STORED / f"{name}.safetensors"
    known = pd.read_csv(STORED / "chances.csv")[name].to_numpy()
    assert len(leaks(old)) > 30
    sh.load_models(old, estimator).save(new := tmp_path / "saved")
    assert leaks(new) == []
    for path in (old, new):
        assert sh.load_models(path, estimator).predict_proba(rows)[:, 1] == pytest.approx(known)
    estimator[-1].coef_ *= 1.01
    for path in (old, new):
        with pytest.raises(sh.InputError, match="its scores differ"):
            sh.load_models(path, estimator)
