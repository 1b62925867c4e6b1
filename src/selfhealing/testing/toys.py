"""The small models and data that plugins are checked on."""

from collections.abc import Callable, Iterable
from itertools import permutations

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.reader import Reader
from selfhealing.api.text import Texts

_WORDS = ("the", "story", "acting", "music", "seems", "wonderful", "terrible")


def pictures(count: int = 96) -> Splits:
    """Noisy 8×8 images in three classes, each with a bright row of its own."""
    labels, images = torch.arange(count) % 3, 0.6 * torch.rand(count, 1, 8, 8)
    images[torch.arange(count), 0, 2 * labels] += 0.4
    test, train = Samples.of(images, labels).split(count // 4, seed=0)
    return Splits(train, test, ("a", "b", "c"))


def network() -> nn.Module:
    layers = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh())
    return nn.Sequential(
        layers, nn.Flatten(), nn.Linear(128, 12), nn.Tanh(), nn.Linear(12, 3)
    ).eval()


def language_model() -> Reader:
    import tokenizers
    import transformers

    vocabulary = {word: n for n, word in enumerate(("[PAD]", "[UNK]", *_WORDS))}
    words = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(
        "bert", vocab_size=len(vocabulary), intermediate_size=8, **sizes
    )
    return Reader(
        transformers.AutoModelForSequenceClassification.from_config(config).eval(), tokenizer
    )


def sentences() -> Texts:
    texts = [(f"the {thing} seems {verdict}",) for thing in _WORDS[1:4] for verdict in _WORDS[5:]]
    return Texts.of([*texts, ("",), ("?!",)], torch.arange(len(texts) + 2) % 2)


def reviews() -> Texts:
    """Return enough different texts to hold some out."""
    texts = [(" ".join(words),) for words in permutations(_WORDS[1:], 3)]
    return Texts.of(texts, torch.tensor(["wonderful" in text for (text,) in texts]).long())


def segmenter() -> nn.Module:
    return nn.Conv2d(1, 3, 3, padding=1).eval()


def repeats(work: Callable[[], Iterable[Tensor]]) -> bool:
    """Whether `work` gives the same tensors twice under one seed."""
    runs = []
    for _ in range(2):
        with seeded(1):
            runs.append([each.detach().clone() for each in work()])
    return all(map(torch.equal, *runs))


def expect(plugin: object, *protocols: type) -> None:
    if not isinstance(plugin, protocols):
        methods = ", ".join(name for name in vars(protocols[0]) if not name.startswith("_"))
        raise InputError(f"It is no {protocols[0].__name__}: give it {methods}.")


UNSEEDED = (
    "Two runs under one seed differ: draw from torch's global generator, and don't reseed it."
)
