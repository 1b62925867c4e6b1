"""The fitted text controller on SST-2, under the attack that it was fitted on and under others.

    python -m benchmarks.text_defence [NAME...]

A name is an attack's, `none` for the clean sentences, or `lora-at` for fine-tuning at about the
same cost. The controller is kept in the folder of models.
"""

import argparse
from functools import cache
from pathlib import Path

import selfhealing as sh
from benchmarks.measure import header, percent, row
from benchmarks.subjects import MODELS
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.harness.core.stats import Share
from selfhealing.harness.inputs.texts import reader_of

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ATTACKS = {
    "edits": (100, "edits"),
    "char-swaps": (50, {"name": "char-swaps", "words": 0.2, "queries": 100}),
    "synonyms": (100, "synonyms"),
    "edits-500": (50, {"name": "edits", "queries": 500}),
}
"""The number of validation sentences for each. The smaller sets are part of the larger."""
LORA_AT = {"name": "lora-at", "epochs": 1, "share": 1.0, "attack": {"name": "edits", "queries": 2}}
LORA_TEXTS = 2400
"""Each is trained on as it is and once attacked, which costs about what healing does."""


@cache
def sst2():
    return build("dataset", "sst2").texts()


def reader():
    return build("model", {"name": "huggingface-text", "id": NAME}).reader(sst2().classes, False)


@cache
def healed(path):
    model = reader().model
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        sh.save(sh.heal(model, sst2().train, threat="edits"), path)
    return sh.load(path, model)


def fine_tuned():
    with seeded(0):
        build("trainer", LORA_AT).train(own := reader(), sst2().train.split(LORA_TEXTS, 0)[0])
    return own.model


def clean(model, texts):
    own = reader_of(model, None)
    return Share.of(own.scores(own.encode(texts.texts)).argmax(1) == texts.labels)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", default=["none", "edits", "char-swaps", "synonyms"])
    options.add_argument("--models", type=Path, default=MODELS)
    given = options.parse_args()
    header("attack", "sentences", "plain %", "robust %", "oblivious %")
    for name in given.names:
        model = fine_tuned() if name == "lora-at" else healed(given.models / "sst2.safetensors")
        if name == "none":
            test = build("dataset", {"name": "sst2", "split": "test"}).texts().test
            for title, texts in {"none": sst2().test, "none, on the test split": test}.items():
                plain, controlled = clean(model.model, texts), clean(model, texts)
                row(title, len(texts), percent(plain), percent(controlled), "")
            continue
        count, attack = ATTACKS["edits" if name == "lora-at" else name]
        found = sh.evaluate(model, sst2().test.split(count, 0)[0], attacks=[attack])
        plain = found.baseline and found.baseline.robust
        row(name, count, *map(percent, (plain, found.robust, found.oblivious)))


if __name__ == "__main__":
    main()
