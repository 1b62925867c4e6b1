"""Tiny language models, and a task that they learn in a second."""

import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from selfhealing._internal.torch.state import seeded
from selfhealing.api.reader import Reader

KINDS = {
    "negative": ["awful", "boring", "dreadful"],
    "positive": ["great", "charming", "superb"],
}
FILLERS = ["the", "film", "story", "actor", "plot", "scene", "was", "quite", "charmed", "bored"]
LETTERS = "abcdefghijklmnopqrstuvwxyz"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{each}" for each in LETTERS)]
VOCABULARY += [*FILLERS, *KINDS["negative"], *KINDS["positive"]]
BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIDES = ("encoder", "decoder")
SIZES = {
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "bert": {**BERT, "intermediate_size": 32},
    "roberta": {**BERT, "intermediate_size": 32, "type_vocab_size": 2},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3},
    "opt": {**BERT, "ffn_dim": 32, "word_embed_proj_dim": 16},
    "bart": {
        **{f"{side}_{key}": 2 for side in SIDES for key in ("layers", "attention_heads")},
        **{f"{side}_ffn_dim": 32 for side in SIDES},
        "d_model": 16,
        "eos_token_id": 3,
        "decoder_start_token_id": 3,
        "init_std": 0.3,
    },
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    | {"eos_token_id": 3, "decoder_start_token_id": 0},
    "xlnet": {"d_model": 16, "n_layer": 2, "n_head": 2, "d_inner": 32, "d_head": 8}
    | {"initializer_range": 0.3},
}


@pytest.fixture(scope="session")
def tokenizer():
    words = Tokenizer(models.WordPiece({w: n for n, w in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    words.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_input_names=["input_ids", "attention_mask"],
    )


@pytest.fixture(scope="session")
def tiny():
    def build(kind, names=tuple(KINDS)):
        config = transformers.AutoConfig.for_model(
            kind,
            vocab_size=len(VOCABULARY),
            pad_token_id=0,
            id2label=dict(enumerate(names)),
            **({} if kind == "xlnet" else {"max_position_embeddings": 130}),
            **SIZES[kind],
        )
        return transformers.AutoModelForSequenceClassification.from_config(config).eval()

    return build


@pytest.fixture(scope="session")
def reviews():
    """Texts whose label is the kind of their one telling word, and those labels."""
    draw, texts = random.Random(0), []
    for row in range(240):
        words = draw.choices(FILLERS, k=draw.randint(3, 8))
        words.insert(draw.randrange(len(words)), draw.choice([*KINDS.values()][row % 2]))
        texts.append(" ".join(words))
    return texts, [row % 2 for row in range(240)]


@pytest.fixture(scope="session")
def trained(tiny, tokenizer, reviews):
    """A model that tests share: copy it before changing it."""
    with seeded(0):
        reader = Reader(tiny("distilbert"), tokenizer)
        rows, labels = reader.encode([(text,) for text in reviews[0]]), torch.tensor(reviews[1])
        optimiser = torch.optim.Adam(reader.model.parameters(), 0.005)
        for _ in range(60):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(reader.forward(rows), labels).backward()
            optimiser.step()
    reader.model.zero_grad()
    return reader.model


@pytest.fixture(scope="session")
def saved(trained, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    trained.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
