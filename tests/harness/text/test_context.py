"""An edit is read in its context, and seeing inside a model never raises its figure."""

import random
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from tokenizers import Tokenizer, models
from torch import nn

import selfhealing as sh

JAPANESE = ["映画", "物語", "俳優", "音楽", "今日", "友達", "場面", "監督", "時間", "劇場"]
ENGLISH = ["the ", "film ", "story ", "actor ", "scene "]


class Bag(nn.Module):
    """The mean of its tokens' vectors, of which only the keywords' say anything."""

    main_input_name = "input_ids"
    config = SimpleNamespace(id2label={0: "bad", 1: "good"}, pad_token_id=0)

    def __init__(self, size):
        super().__init__()
        self.vectors = nn.Embedding.from_pretrained(torch.zeros(size, 2), freeze=False)
        self.vectors.weight.data[-2:] = 100 * torch.eye(2)

    def get_input_embeddings(self):
        return self.vectors

    def forward(self, input_ids, attention_mask):
        summed = (self.vectors(input_ids) * attention_mask[..., None]).sum(1)
        return summed / attention_mask.sum(1, keepdim=True) + torch.tensor([0.1, 0])


def keyword_task(fillers, keywords, count, length):
    """A model, its tokenizer, the same as a function of strings, and texts with one keyword."""
    vocabulary = [(word, -1.0) for word in ("<pad>", "<unk>", *fillers, *keywords)]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.Unigram(vocabulary, unk_id=1)),
        pad_token="<pad>",
        model_input_names=["input_ids", "attention_mask"],
    )
    model, draw, texts = Bag(len(vocabulary)), random.Random(0), []
    for row in range(count):
        words = draw.choices(fillers, k=length)
        words.insert(draw.randrange(length), keywords[row % 2])
        texts.append("".join(words))

    def function(batch):
        return model(**tokenizer(batch, padding=True, return_tensors="pt"))

    return model, tokenizer, function, (texts, [row % 2 for row in range(count)])


@pytest.mark.parametrize("threat", ["edits", "single-slip"])
@pytest.mark.parametrize(
    ("fillers", "keywords", "length"),
    [(JAPANESE, ["退屈", "最高"], 44), (ENGLISH, ["not good ", "so good "], 3)],
    ids=["without spaces", "tokens that span a space"],
)
def test_a_keyword_falls_to_one_slip_however_the_model_is_given(fillers, keywords, length, threat):
    """A text that loses its keyword is answered with class 0, so only that class survives."""
    model, tokenizer, function, data = keyword_task(fillers, keywords, 4, length)
    expected = [label == 0 for label in data[1]]
    inside = sh.evaluate(model, data, tokenizer=tokenizer, threat=threat)
    assert inside.clean.value == 1
    assert inside.samples["robust"].tolist() == expected
    assert sh.evaluate(function, data, threat=threat).samples["robust"].tolist() == expected


def test_a_fixed_set_is_read_and_scored(tmp_path):
    texts = ["a great film", "a dull film", "great fun", "so dull", "a fine film", "just fine"]
    labels = [3, 1, 3, 1, 2, 2]
    model = make_pipeline(CountVectorizer(), LogisticRegression(C=100)).fit(texts, labels)
    hard = pd.DataFrame({"text": ["not great", "dull", "far from fine"], "label": [1, 1, 1]})
    hard.loc[3] = "fine", 2
    hard.to_csv(tmp_path / "hard.csv", index=False)
    threat = {"data": {"name": "texts", "path": tmp_path / "hard.csv"}}
    result = sh.evaluate(model, (texts, labels), threat=threat)
    assert (result.clean.value, result.clean.n) == (1, 6)
    assert (result.robust.value, result.robust.n) == (model.score(hard["text"], hard["label"]), 4)
    assert result.robust.value == 0.5
    with pytest.raises(sh.InputError, match="brings samples of its own"):
        sh.evaluate(model, (texts, labels), threat=threat, groups=labels)
    with pytest.raises(sh.InputError, match="no such file"):
        sh.evaluate(model, (texts, labels), threat={"data": {"name": "texts", "path": "no.csv"}})
