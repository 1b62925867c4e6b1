"""The fitted text controller on SST-2: beside `lora-at`, and under attacks that it never met.

    python -m benchmarks.text_defence CONTROLLER STEP...

The step `fit` writes CONTROLLER, and the others read it. Times are the process's CPU time.
"""

import sys
import time

from torch import nn

import selfhealing as sh
from benchmarks.overhead import text_overhead
from selfhealing._registry.lookup import build
from selfhealing._torch.state import seeded

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ATTACKS = {
    "edits": (100, "edits"),
    "edits-500": (50, {"name": "edits", "queries": 500}),
    "char-swaps": (50, {"name": "char-swaps", "words": 0.2, "queries": 100}),
    "synonyms": (100, "synonyms"),
    "single-slip": (30, "single-slip"),
}
"""The number of validation sentences for each. The smaller sets are part of the larger."""
LORA_AT = {"name": "lora-at", "epochs": 1, "share": 1.0, "attack": {"name": "edits", "queries": 2}}
LORA_TEXTS = 2400
"""Each is trained on as it is and once attacked, which costs about what `fit` does."""


def show(name, model, texts, attack):
    result = sh.evaluate(model, texts, attacks=[attack])
    if result.baseline:
        print(name, "plain:", result.baseline.clean, result.baseline.robust)
    print(name, result, sep="\n")
    print("survivors:", texts.ids[result.samples["robust"].tolist()].tolist())


def clean(reader, texts):
    return float(
        (reader.scores(reader.encode(texts.texts)).argmax(1) == texts.labels).float().mean()
    )


def run(step, file, data):
    reader = build("model", {"name": "huggingface-text", "id": NAME}).reader(data.classes, False)
    start = time.process_time()
    if step == "fit":
        sh.save(sh.heal(reader.model, data.train, threat="edits"), file)
    elif step == "lora-at":
        with seeded(0):
            texts = data.train.split(LORA_TEXTS, 0)[0]
            build("trainer", LORA_AT).train(reader, texts)
        print(f"lora-at trained in {time.process_time() - start:.0f} s")
        show(step, reader.model, data.test.split(100, 0)[0], "edits")
    elif step == "clean":
        healed = sh.load(file, reader.model)
        both = (clean(type(reader)(m, reader.tokenizer), data.test) for m in (reader.model, healed))
        print("clean on all validation sentences, plain and healed:", *both)
        print("time over the plain pass:", text_overhead(reader, healed, data.test.texts))
    else:
        count, attack = ATTACKS[step]
        healed, texts = sh.load(file, reader.model), data.test.split(count, 0)[0]
        if step == "single-slip":  # The plain model reads thousands of slips apart: cap its search.
            show("plain, 100 queries", reader.model, texts, {"name": step, "queries": 100})
        if step in ("single-slip", "edits-500"):
            healed = Undivided(healed)
        show(step, healed, texts, attack)
    print(f"{step} took {time.process_time() - start:.0f} s", flush=True)


class Undivided(nn.Module):
    """A healed model that `evaluate` takes as one system, with no plain model to attack first."""

    def __init__(self, healed):
        super().__init__()
        self.healed = healed

    def __getattr__(self, name):
        inner = super().__getattr__("healed")
        return inner if name == "healed" else getattr(inner, name)

    def forward(self, **inputs):
        return self.healed(**inputs)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        run(each, sys.argv[1], build("dataset", "sst2").texts())
