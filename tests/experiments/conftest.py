"""Small stand-ins for the public data sets and models, in their publishers' formats."""

import gzip
import json

import numpy as np
import pandas as pd
import pooch
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from selfhealing.datasets.cifar import CIFAR10, CIFAR100
from selfhealing.datasets.voc import CLASSES
from selfhealing.harness.core import stats
from selfhealing.plugins.attacks.text import wordnet

NLI = ("entailment", "neutral", "contradiction")
VOC_OBJECT = (
    "<object><name>{}</name><difficult>{}</difficult><part><name>head</name></part></object>"
)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_picture(path, shape, random):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8)).save(path, "JPEG")


def write_mnist(folder):
    """scikit-learn's digits, which a small model learns in a moment."""
    digits = load_digits()
    pixels, labels = np.uint8(digits.images * 255 / 16), np.uint8(digits.target)
    for part, rows in {"train": slice(400), "t10k": slice(400, 500)}.items():
        for name, values in {"images-idx3": pixels[rows], "labels-idx1": labels[rows]}.items():
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            write(folder / f"{part}-{name}-ubyte.gz", gzip.compress(header + values.tobytes()))


def write_cifar(folder, reader, random):
    for name in (*reader.training, reader.testing):
        records = (bytes([n % 3] * reader.label_bytes) + random.bytes(3072) for n in range(6))
        write(folder / reader.inner / name, b"".join(records))
    write(folder / reader.inner / reader.names, "a\nb\nc\n")


def write_tiny_imagenet(folder, random):
    write(folder / "wnids.txt", "n02\nn01\n")
    annotations = (f"val_{n}.JPEG\tn0{2 - n % 2}\t0\t0\t9\t9\r\n" for n in range(6))
    write(folder / "val/val_annotations.txt", "".join(annotations))
    for n in range(6):
        shape = (16, 16, 3) if n else (16, 16)  # the real set has some grey pictures too
        write_picture(folder / f"train/n0{1 + n % 2}/images/{n}.JPEG", shape, random)
        write_picture(folder / f"val/images/val_{n}.JPEG", (16, 16, 3), random)


def write_voc(folder, random):
    write(folder / "ImageSets/Main/trainval.txt", "0\n1\n2\n")
    write(folder / "ImageSets/Main/test.txt", "3\n4\n5\n")
    for n in range(6):
        objects = VOC_OBJECT.format(CLASSES[n], 0) + VOC_OBJECT.format("person", n % 2)
        write(folder / f"Annotations/{n}.xml", f"<annotation>{objects}</annotation>")
        write_picture(folder / f"JPEGImages/{n}.jpg", (20 + n, 30, 3), random)


def write_adult(folder, random):
    """Older people who work longer hours earn more."""
    for name, size in {"adult.data": 300, "adult.test": 100}.items():
        ages, hours = random.integers(17, 90, size), random.integers(1, 99, size)
        jobs = random.choice(["Sales", "Craft-repair", "Tech-support"], size)
        sexes, gains = random.choice(["Male", "Female"], size), random.integers(9999, size=size)
        rows = (
            f"{age}, Private, 9, 11th, 7, Divorced, {job}, Wife, White, {sex}, {gain}, 0, {hour}, "
            f"Peru, {'>50K' if age + hour > 105 else '<=50K'}\n"
            for age, job, sex, gain, hour in zip(ages, jobs, sexes, gains, hours, strict=True)
        )
        write(folder / name, "".join(rows))


def write_compas(folder, random, size=400):
    counts = ["juv_fel_count", "juv_misd_count", "juv_other_count", "priors_count"]
    table = pd.DataFrame(random.integers(12, size=(size, 4)), columns=counts).assign(
        sex=random.choice(["Male", "Female"], size),
        age=random.integers(25, 46, size),
        age_cat="25 - 45",
        race=random.choice(["African-American", "Caucasian", "Hispanic", "Other"], size),
        c_charge_degree=random.choice(["F", "M"], size),
        days_b_screening_arrest=0,
        is_recid=0,
        score_text="Low",
    )
    table["two_year_recid"] = (table["priors_count"] > 5).astype(int)
    write(folder / "compas-scores-two-years.csv", table.to_csv(index=False))


def write_texts(folder, reviews):
    rows = [f"{text}\t{label}\n" for text, label in zip(*reviews, strict=True)]
    write(folder / "sst2/train.tsv", "".join(["sentence\tlabel\n", *rows[:40]]))
    write(folder / "sst2/dev.tsv", "".join(["sentence\tlabel\n", *rows[40:60]]))

    pairs = [(NLI[n % 3], reviews[0][n], reviews[0][-n]) for n in range(30)]
    table = "\n".join(map("\t".join, [("label", "premise", "hypothesis"), *pairs]))
    for name in ("snli-test", "mnli-matched", "mnli-mismatched"):
        write(folder / f"nli/{name}.tsv", table)

    def as_lines(*keys):
        return "".join(json.dumps(dict(zip(keys, pair, strict=True))) + "\n" for pair in pairs)

    for corpus, test in {"snli_1.0": "test", "multinli_1.0": "dev_matched"}.items():
        for part in ("train", test):
            lines = as_lines("gold_label", "sentence1", "sentence2")
            write(folder / corpus / f"{corpus}_{part}.jsonl", lines)
    for number in (1, 2, 3):
        lines = as_lines("label", "context", "hypothesis")
        write(folder / f"anli_v1.0/R{number}/test.jsonl", lines)
    for part in ("noun", "verb", "adj", "adv"):
        write(folder / f"wordnet/data.{part}", "0 00 a 02 awful 0 charmed 0")


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory, reviews):
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    write_mnist(folder / "mnist")
    write_mnist(folder / "fashion-mnist")
    write_cifar(folder, CIFAR10, random)
    write_cifar(folder, CIFAR100, random)
    write_tiny_imagenet(folder / "tiny-imagenet-200", random)
    write_voc(folder / "VOCdevkit/VOC2007", random)
    write_voc(folder / "VOCdevkit/VOC2012", random)
    write_adult(folder / "adult", random)
    write_compas(folder / "compas", random)
    write_texts(folder, reviews)
    return folder


@pytest.fixture(autouse=True)
def _on_stand_ins(stand_ins, monkeypatch):
    monkeypatch.setenv("SELFHEALING_DATA", str(stand_ins))
    monkeypatch.setattr(wordnet, "_INSTALLED", stand_ins / "wordnet")
    monkeypatch.setattr(pooch, "retrieve", lambda url, *_, **__: pytest.fail(f"no stand-in: {url}"))
    monkeypatch.setattr(stats, "_MOST_PAIRS", 3)  # of timed calls, which measure the overhead
