"""PID's overhead on DistilBERT, fitting memory, and our text attack beside TextAttack's."""

import time

import pytest
import torch

import selfhealing as sh
from benchmarks.measure import in_own_process
from benchmarks.overhead import text_overhead
from selfhealing._internal.registry.lookup import build
from selfhealing.api.reader import Reader
from selfhealing.plugins.attacks.text.recipes import DeepWordBug, load_textattack

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LIMITS = {"queries": 60, "words": 0.2}


@pytest.fixture(scope="module")
def task():
    data = build("dataset", "sst2").texts()
    return build("model", {"name": "huggingface-text", "id": NAME}).reader(
        data.classes, False
    ), data


def test_pid_costs_at_most_5_percent_on_distilbert(task):
    reader, data = task
    ratios = {}
    for name, gains in {"PD": {}, "PID": {"ki": 0.5}}.items():
        healed = sh.heal(
            reader.model, data.train.split(500, 0)[0], preset="paper-pid", controller=gains
        )
        ratios[name] = sorted(text_overhead(reader, healed, data.test.texts) for _ in range(3))
        print(f"\n{name} over plain:", *(f"{each:.3f}" for each in ratios[name]))
    assert ratios["PD"][1] <= 1.05


def fit(count):
    """A narrow model, beside whose small footprint any growth would show."""
    import transformers

    config = transformers.DistilBertConfig(dim=96, n_layers=2, n_heads=2, hidden_dim=192)
    model = transformers.DistilBertForSequenceClassification(config)
    texts = (2 * list(build("dataset", "sst2").texts().train.texts))[:count]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    sh.heal(model, texts, tokenizer=tokenizer, preset="paper-pid")


def test_fitting_ten_times_the_texts_takes_no_more_memory():
    (_, few), (_, many) = (in_own_process(fit, count) for count in (1000, 10_000))
    print(f"\npeak {few:.0f} MiB for 1,000 texts, {many:.0f} MiB for 10,000")
    assert many <= 1.2 * few


class Stock(DeepWordBug):
    """The recipe on TextAttack's own wrapper, which pads every text to 512 tokens."""

    def build(self, wrapper):
        from textattack.models.wrappers import HuggingFaceModelWrapper

        if hasattr(wrapper, "target"):
            wrapper = HuggingFaceModelWrapper(wrapper.model, wrapper.tokenizer)
        return DeepWordBug().build(wrapper)


def attacked(reader: Reader, texts, attack):
    """The share of right answers that `attack` turns, and its CPU seconds per text."""
    start = time.process_time()
    with torch.no_grad():
        result = sh.evaluate(reader.model, texts, tokenizer=reader.tokenizer, attacks=[attack])
    return 1 - result.robust.value / result.clean.value, (time.process_time() - start) / len(texts)


def test_edits_are_five_times_as_fast_as_deepwordbug_and_no_weaker(task):
    """Needs the textattack extra and NLTK's stop words."""
    pytest.importorskip("flair")
    load_textattack()
    reader, data = task
    few, many = (data.test.split(count, 1)[0] for count in (5, 100))
    ours, recipe = build("attack", {"name": "edits", **LIMITS}), DeepWordBug(**LIMITS)
    found = {
        "edits, 5 texts": attacked(reader, few, ours),
        "deepwordbug on the stock wrapper, 5 texts": attacked(reader, few, Stock(**LIMITS)),
        "edits, 100 texts": attacked(reader, many, ours),
        "deepwordbug on our wrapper, 100 texts": attacked(reader, many, recipe),
    }
    for name, (success, seconds) in found.items():
        print(f"\n{name}: {success:.1%} turned, {seconds:.2f} s per text", end="")
    fast, slow, strong, weak = found.values()
    assert 5 * fast[1] <= slow[1]
    assert strong[0] >= weak[0]
