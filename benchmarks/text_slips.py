"""`heal` on texts with no threat named, under real people's misspellings and random slips.

    python -m benchmarks.text_slips --misspellings FILE [NAME...]
    python -m benchmarks.text_slips --treebanks FOLDER unusual

A name is `sst2`, `mnli` or `embedding`. FILE is noise/en.natural of ybisk/charNMT-noise (Belinkov
and Bisk, 2018), and FOLDER holds .conllu files of Universal Dependencies.
Neither is seen by any fit. The controllers are kept in the folder of models.
"""

import argparse
import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from random import Random

import torch
from symspellpy import SymSpell, Verbosity
from transformers import AutoModel, AutoModelForSequenceClassification

import selfhealing as sh
from benchmarks.measure import header, percent, row
from benchmarks.subjects import MODELS
from selfhealing._internal.registry.lookup import build
from selfhealing.api.reader import TextTarget
from selfhealing.api.text import Texts
from selfhealing.harness.core.stats import Share
from selfhealing.harness.inputs.texts import reader_of
from selfhealing.harness.text.reading import matched_texts

NAMES = {
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "mnli": "cross-encoder/nli-MiniLM2-L6-H768",
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
}
NEIGHBOURS = 10
TEXT = "# text = "
CLOSE = 0.5
"""Classifiers run in bfloat16, and again in full where the top two scores are this close."""
WORDS = re.compile(r"(?<![\w'])[A-Za-z0-9]*[A-Za-z][A-Za-z0-9]*(?![\w'])")
"""What the spelling corrector is given. Numbers, marks and contractions stay as they are."""


@dataclass
class Subject:
    healed: sh.Healed
    train: Texts
    test: Texts
    embeds: bool

    def target(self, model):
        """The model as a function of texts, which remembers its answers."""
        reader = replace(reader_of(model, None), embeds=self.embeds)
        return TextTarget(reader, CLOSE if reader.gains_by_bfloat16 and not self.embeds else None)


def subject(name, folder):
    embeds = name == "embedding"
    model = (AutoModel if embeds else AutoModelForSequenceClassification).from_pretrained(
        NAMES[name]
    )
    if name == "mnli":
        nli = Path(os.environ["SELFHEALING_DATA"], "nli")
        parts = {"path": nli / "mnli-matched.tsv", "test": nli / "mnli-mismatched.tsv"}
        texts = build("dataset", {"name": "texts", **parts}).texts()
    else:
        texts = build("dataset", {"name": "sst2", "split": "test"}).texts()
    if not embeds:
        texts = matched_texts(texts, reader_of(model, None).names)
    if not (path := folder / f"slips-{name}.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        sh.save(sh.heal(model, list(texts.train.texts)), path)
    return Subject(sh.load(path, model), texts.train, texts.test, embeds)


def damaged_sets(texts, misspellings):
    """The texts under each kind of damage. A listed word gets one of its misspellings at random."""
    lines = map(str.split, misspellings.read_text("utf-8").splitlines())
    errors, draw = {word: wrong for word, *wrong in lines}, Random(0)

    def misspelt(part, share):
        return " ".join(
            draw.choice(errors[word]) if word in errors and draw.random() < share else word
            for word in part.split()
        )

    slips = build("attack", "slips")
    return {
        "none": list(texts),
        "real, every listed word": [tuple(misspelt(part, 1) for part in text) for text in texts],
        "real, 30% of them": [tuple(misspelt(part, 0.3) for part in text) for text in texts],
        "random slips": [slips.slipped_text(text, draw) for text in texts],
    }


def spelling_correctors(train):
    """SymSpell's two ways to correct a text. The training texts' words make half of its counts."""
    speller, folder = SymSpell(), files("symspellpy")
    speller.load_dictionary(folder / "frequency_dictionary_en_82_765.txt", 0, 1)
    speller.load_bigram_dictionary(folder / "frequency_bigramdictionary_en_243_342.txt", 0, 2)
    counts = Counter(word for text in train for word in WORDS.findall(" ".join(text).lower()))
    scale = sum(speller.words.values()) // counts.total()
    for word, count in counts.items():
        speller.create_dictionary_entry(word, scale * count)

    @cache
    def nearest(word):
        return speller.lookup(word, Verbosity.TOP, include_unknown=True, transfer_casing=True)[0]

    @cache
    def compound(phrase):
        return speller.lookup_compound(phrase, 2, transfer_casing=True)[0]

    phrases = re.compile(f"{WORDS.pattern}(?: {WORDS.pattern})*")
    return [
        lambda part: WORDS.sub(lambda word: nearest(word[0]).term, part),
        lambda part: phrases.sub(lambda phrase: compound(phrase[0]).term, part),
    ]


def judges(tested, clean):
    """For each measure, the function from outputs to each text's credit."""
    if not tested.embeds:
        return {"accuracy": lambda scores: scores.argmax(1) == tested.test.labels}
    clean = torch.nn.functional.normalize(clean)
    own = torch.eye(len(clean), dtype=torch.bool)

    def nearest(vectors):
        return (vectors @ clean.T).masked_fill(own, -torch.inf).topk(NEIGHBOURS).indices

    def finds_itself(vectors):
        return (vectors @ clean.T).argmax(1) == (clean @ clean.T).argmax(1)

    def keeps_neighbour(vectors):
        return (nearest(vectors) == nearest(clean)[:, :1]).any(1)

    return {"finds itself": finds_itself, f"neighbour in top {NEIGHBOURS}": keeps_neighbour}


def damage_rows(name, tested, misspellings):
    plain, healed = tested.target(tested.healed.model), tested.target(tested.healed)
    correctors, outputs = spelling_correctors(tested.train.texts), {}
    for damage, texts in damaged_sets(tested.test.texts, misspellings).items():
        corrected = ([tuple(map(correct, text)) for text in texts] for correct in correctors)
        outputs[damage] = [*map(plain.scores, [texts, *corrected]), healed.scores(texts)]
    clean = outputs["none"][0]
    for measure, judge in judges(tested, clean).items():
        for damage, each_system in outputs.items():
            shares = [Share.of(judge(output)) for output in each_system]
            lost = Share.of(judge(clean)).value - shares[0].value
            won = f"{(shares[-1].value - shares[0].value) / lost:.0%}" if lost > 0 else ""
            row(f"{name}, {measure}", damage, *map(percent, shares), won)


def unusual_rows(tested, treebanks):
    """How often clean texts of another kind are changed, and how often that changes the answer."""
    plain, healed = tested.target(tested.healed.model), tested.target(tested.healed)
    correct = spelling_correctors(tested.train.texts)[0]
    for file in sorted(treebanks.glob("*.conllu")):
        lines = file.read_text("utf-8").splitlines()
        texts = [(line.removeprefix(TEXT),) for line in lines if line.startswith(TEXT)]
        texts = Random(0).sample(texts, min(500, len(texts)))
        rows = [row["input_ids"] for row in plain.reader.encode(texts)]
        corrected = [(correct(text),) for (text,) in texts]
        cells, before = [], plain.scores(texts)
        for changed, after in (
            (
                [new != old for new, old in zip(corrected, texts, strict=True)],
                plain.scores(corrected),
            ),
            ([list(healed.reader.seen(ids)[0]) != ids for ids in rows], healed.scores(texts)),
        ):
            other_answer = after.argmax(1) != before.argmax(1)
            cells += [Share.of(torch.tensor(changed)), Share.of(other_answer)]
        row(file.stem.partition("-")[0], *map(percent, cells))


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", default=list(NAMES))
    options.add_argument("--misspellings", type=Path)
    options.add_argument("--treebanks", type=Path)
    options.add_argument("--models", type=Path, default=MODELS)
    given = options.parse_args()
    if given.names == ["unusual"] and given.treebanks:
        answers = "SymSpell changes %", "its answers differ %", "healing changes %"
        header("treebank", *answers, "its answers differ %")
        unusual_rows(subject("sst2", given.models), given.treebanks)
    elif given.misspellings and set(given.names) <= set(NAMES):
        systems = "plain %", "SymSpell by word %", "SymSpell compound %", "healed %"
        header("model", "damage", *systems, "won back")
        for name in given.names:
            damage_rows(name, subject(name, given.models), given.misspellings)
    else:
        options.error("give --misspellings with any of the models, or --treebanks with unusual")


if __name__ == "__main__":
    main()
