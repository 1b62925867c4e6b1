"""The four recipes of Chapter 4, as TextAttack builds them, on stand-ins for their downloads.

Word vectors, HowNet and NLTK's data are small files in their own formats and places. The three
networks (two sentence encoders and flair's tagger) are replaced where they are loaded.
"""

import json
import pickle
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import selfhealing as sh
from selfhealing.plugins.attacks.text import recipes

pytestmark = pytest.mark.skipif(find_spec("textattack") is None, reason="needs TextAttack")
SWAPS = {"great": "awful", "charming": "boring", "superb": "dreadful"}
SWAPS |= {b: a for a, b in SWAPS.items()}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def nltk_data(folder):
    write(folder / "corpora/stopwords/english", "the\nwas\n")
    write(folder / "taggers/universal_tagset/en-ptb.map", "JJ\tADJ\n")
    name = "averaged_perceptron_tagger_eng"
    for part, content in {"weights": {}, "tagdict": {}, "classes": ["JJ"]}.items():
        write(folder / f"taggers/{name}/{name}.{part}.json", json.dumps(content))


def textattack_cache(folder):
    words = list(SWAPS)
    vectors = folder / "word_embeddings/paragramcf"
    write(vectors / "wordlist.pickle", pickle.dumps({word: n for n, word in enumerate(words)}))
    np.save(vectors / "paragram.npy", 1 + 0.1 * np.eye(len(words), dtype=np.float32))
    np.save(vectors / "nn.npy", [[n, words.index(SWAPS[word])] for n, word in enumerate(words)])
    for name in ("mse_dist.p", "cos_sim.p"):
        write(vectors / name, pickle.dumps({n: {} for n in range(len(words))}))
    senses = {word: {"adj": [other]} for word, other in SWAPS.items()}
    write(folder / "transformations/hownet/word_candidates_sense.pkl", pickle.dumps(senses))


def encoded(sentences):
    """Texts of like length are alike."""
    return torch.tensor([[20.0, len(each.split())] for each in sentences])


def tag(sentence, **_):
    for token in sentence:
        token.add_label("upos", "ADJ")


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    recipes.load_textattack()
    import flair.models
    import nltk
    from textattack.shared import utils

    nltk_data(tmp_path / "nltk")
    textattack_cache(tmp_path / "textattack")
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk")])
    listed = nltk.corpus.WordListCorpusReader(str(tmp_path / "nltk/corpora/stopwords"), ["english"])
    monkeypatch.setitem(vars(nltk.corpus), "stopwords", listed)
    monkeypatch.setattr(utils.install, "TEXTATTACK_CACHE_DIR", str(tmp_path / "textattack"))
    monkeypatch.setattr(flair.models.SequenceTagger, "load", lambda _: SimpleNamespace(predict=tag))
    monkeypatch.setattr(recipes, "_checked", set())

    class Encoder(SimpleNamespace):
        def __init__(self, _name):
            super().__init__(encode=encoded, to=lambda _device: None)

    for name, members in {
        "tensorflow_hub": {"load": lambda _url: encoded},
        "sentence_transformers": {"SentenceTransformer": Encoder},
    }.items():
        vars(module := ModuleType(name)).update(members, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("name", ["a2t", "pso", "textbugger", "textfooler"])
def test_each_recipe_of_chapter_4_runs_end_to_end(name, trained, tokenizer, reviews):
    texts = [text for text in reviews[0] if len(text.split()) > 4][:4]
    labels = [reviews[1][reviews[0].index(text)] for text in texts]
    result = sh.evaluate(trained, (texts, labels), tokenizer=tokenizer, attacks=[name])
    assert (result.clean.value, result.robust.value) == (1, 0)
    if name != "textbugger":  # the only swap on offer is the one that turns the label
        swapped = [" ".join(SWAPS.get(word, word) for word in text.split()) for text in texts]
        assert result.adversarial == swapped


def test_a_recipe_aims_for_the_target_and_not_for_any_wrong_class():
    def scores(texts):
        """Class 1 leads once either word is spoiled, and class 2 only when both are."""
        spoiled = [("lovely" not in text) + ("picture" not in text) for text in texts]
        return [[1.5 - n, float(n > 0), 0.7 * n] for n in spoiled]

    data = ["a lovely picture"], [0]
    free, aimed = (sh.evaluate(scores, data, attacks=["char-swaps"], target=t) for t in (None, 2))
    assert free.samples["adversarial_prediction"].tolist() == [1]
    assert aimed.samples["adversarial_prediction"].tolist() == [2]
