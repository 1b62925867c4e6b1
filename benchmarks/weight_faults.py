"""Healing from a reference, on published models whose weights are rounded, pruned or damaged.

`faults` and `budgets` take the ResNet-20, 512 training images without labels and the first 2,000
test images. `photographs`, `baselines` and `other_ways` need `--outside`, as
`benchmarks.real_sizes` does. `language` is fitted on SST-2's film reviews, and judged on the
captions that are SNLI's premises.
"""

import time
from argparse import Namespace
from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.nn import functional

import selfhealing as sh
from benchmarks import real_sizes
from benchmarks.measure import header, parser, row, wanted
from benchmarks.resnet_healing import cifar, resnet
from benchmarks.weight_baselines import bias_corrected, gptq, recalibrated
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.packed import packed_bytes
from selfhealing.api.scores import class_scores

FITTED_ON, JUDGED_ON, BATCH = 512, 2000, 50
FAULTS = {
    "3-bit weights": {"name": "rounding", "bits": 3},
    "70% pruned": {"name": "pruning", "share": 0.7, "keep": ["network.linear"]},
    "0.4% of bits flipped": {"name": "bit-flips", "share": 0.004},
    "noise of 0.25 deviations": {"name": "weight-noise", "std": 0.25},
}
PHOTOGRAPHS = 128
FALLING_SHORT = ("ResNet-50", 4), ("ResNet-50", 3), ("ViT-B/16", 3)
LANGUAGE_MODEL, FITTED_TOKENS, JUDGED_TOKENS, WINDOW = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    2**13,
    2**12,
    256,
)


@cache
def images():
    """Return the images to fit on, and labelled ones to judge on."""
    x, (test, labels) = cifar().train.take(slice(FITTED_ON))[0], cifar().test.take(slice(JUDGED_ON))
    return x, test.contiguous(memory_format=torch.channels_last), labels


@torch.no_grad()
def accuracy(model):
    _, x, y = images()
    right = torch.cat([model(batch).argmax(1) for batch in x.split(BATCH)]) == y
    return f"{100 * right.float().mean():.1f}"


def timed(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def size_of(healed):
    summary = healed.summary()
    return f"{100 * summary['bytes'] / summary['model_bytes']:.1f}"


def faults(_given):
    original, x = resnet(), images()[0]
    with torch.no_grad():
        one_pass = min(timed(lambda: [*map(original, x.split(BATCH))])[1] for _ in range(3))
    others = "bias correction", "batch-norm", "stored reference"
    header("fault", "faulty", *others, "healed", "size %", "fit, passes", "pass time")
    row("none", accuracy(original), *[""] * 7)
    models = {name: sh.with_fault(original, fault) for name, fault in FAULTS.items()}
    models["3 bits by GPTQ"], seconds = timed(gptq, original, x, 3)
    with TemporaryDirectory() as folder:
        other_images = cifar().train.take(slice(FITTED_ON, 3 * FITTED_ON))[0]
        sh.save_reference(original, other_images, file := Path(folder, "reference.safetensors"))
        for name, faulty in models.items():
            healed, own_seconds = timed(sh.heal, faulty, x, reference=original)
            repaired = bias_corrected(faulty, original, x), recalibrated(faulty, x)
            stored = sh.heal(faulty, x, reference=file)
            costs = size_of(healed), f"{own_seconds / one_pass:.0f}", healed.summary()["pass_time"]
            row(name, *map(accuracy, (faulty, *repaired, stored, healed)), *costs)
        print(f"The stored reference has {file.stat().st_size:,} bytes.")
    print(f"GPTQ took the time of {seconds / one_pass:.0f} passes.")


def budgets(_given):
    original, x = resnet(), images()[0]
    faulty = sh.with_fault(original, FAULTS["3-bit weights"])
    header("model", "kB in all", "accuracy", "without weighing errors")
    row("3 bits", f"{packed_bytes(faulty) / 1000:.0f}", accuracy(faulty), "")
    for budget in (0.025, 0.05, 0.1, 0.3):
        healed, unweighted = (
            sh.heal(faulty, x, reference=original, budget=budget, method=method)
            for method in ("reference", {"name": "reference", "weighted": False})
        )
        size = (packed_bytes(faulty) + healed.summary()["bytes"]) / 1000
        row(f"3 bits, `budget={budget}`", f"{size:.0f}", accuracy(healed), accuracy(unweighted))
    four_bits = sh.with_fault(original, {"name": "rounding", "bits": 4})
    row("4 bits", f"{packed_bytes(four_bits) / 1000:.0f}", accuracy(four_bits), "")


def judging_photographs(given):
    """Return all NIPS photographs, and a function for a model's accuracy on the first of them."""
    study = real_sizes.Study(Namespace(outside=given.outside, models=given.models, model=None))
    pictures, labels = (values[: given.samples] for values in study.photographs)

    def right(model):
        return f"{100 * real_sizes.answers_of(model, pictures).eq(labels).float().mean():.1f}"

    return study.photographs[0], right


def photographs(given):
    _, right = judging_photographs(given)
    x = real_sizes.fitting_pictures(given.outside, PHOTOGRAPHS)

    header("model", "bits", "healthy", "faulty", "healed", "size %", "fit, CPU s", "pass time")
    for name in (name for name in real_sizes.MODELS if wanted(name, given.model)):
        healthy = right(original := real_sizes.model_of(name))
        for bits in (4, 3):
            faulty = sh.with_fault(original, {"name": "rounding", "bits": bits})
            healed, seconds = timed(sh.heal, faulty, x, reference=original)
            costs = size_of(healed), f"{seconds:.0f}", healed.summary()["pass_time"]
            row(name, bits, healthy, right(faulty), right(healed), *costs)


def baselines(given):
    """Other repairs of the ResNet-50, on the photographs that `photographs` takes."""
    _, right = judging_photographs(given)
    original = real_sizes.model_of("ResNet-50")
    x = real_sizes.fitting_pictures(given.outside, PHOTOGRAPHS) / 255
    header("bits", "repair", "accuracy", "fit, CPU s")
    for bits in (4, 3):
        faulty = sh.with_fault(original, {"name": "rounding", "bits": bits})
        fits = {
            "batch-norm": timed(recalibrated, faulty, x),
            "bias correction": timed(bias_corrected, faulty, original, x),
            "GPTQ": timed(gptq, original, x, bits),
        }
        fits["GPTQ, then healed"] = timed(sh.heal, fits["GPTQ"][0], x, reference=original)
        for name, (model, seconds) in fits.items():
            row(bits, name, right(model), f"{seconds:.0f}")


def refined(healed, original, x, passes=2, rate=0.0003):
    """Train the controls' numbers by Adam, to bring the class probabilities to the original's.

    The rate is relative to the size of each tensor.
    """
    numbers = []
    for control in healed.law.projections:
        for name, part in list(control.named_buffers()):
            setattr(control, name, part := part.float().requires_grad_())
            numbers.append(part)
    batches = x.split(4)
    with torch.no_grad():
        goals = [class_scores(original(batch)).softmax(1) for batch in batches]
    optimiser = torch.optim.Adam(
        [{"params": part, "lr": rate * float(part.detach().abs().mean())} for part in numbers]
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, passes * len(batches))
    for batch, goal in [*zip(batches, goals, strict=True)] * passes:
        optimiser.zero_grad()
        functional.cross_entropy(class_scores(healed(batch)), goal).backward(inputs=numbers)
        optimiser.step()
        schedule.step()
    return healed


def other_ways(given):
    """Other ways to heal where the default falls short, on NIPS photographs of many classes."""
    pictures, right = judging_photographs(given)
    x = pictures[-PHOTOGRAPHS // 2 :] / 255
    assert given.samples <= len(pictures) - len(x)

    columns = "then refined", "`budget=0.2`", "faulty, classifier unrounded", "healed, the same"
    header("model", "bits", "healthy", "healed", *columns)
    for name, bits in (case for case in FALLING_SHORT if wanted(case[0], given.model)):
        original, fault = real_sizes.model_of(name), {"name": "rounding", "bits": bits}
        faulty = sh.with_fault(original, fault)
        healed = sh.heal(faulty, x, reference=original)
        figures = [right(healed), right(refined(deepcopy(healed), original, x))]
        figures.append(right(sh.heal(faulty, x, reference=original, budget=0.2)))
        # No site follows the classifier, so the controller is the same without its rounding.
        head = [key for key, part in faulty.named_modules() if isinstance(part, nn.Linear)][-1]
        assert head not in [site.name for site in healed.sites]
        faulty.get_submodule(head).load_state_dict(original.get_submodule(head).state_dict())
        row(name, bits, right(original), *figures, right(faulty), right(healed))


def language(_given):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    original = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32).eval()

    def windows(texts, tokens):
        distinct = dict.fromkeys(text[0] for text in texts[:tokens])
        ids = tokenizer("\n".join(distinct), verbose=False)["input_ids"][:tokens]
        return torch.tensor(ids).view(-1, WINDOW)

    fitted_on = windows(build("dataset", "sst2").texts().train.texts, FITTED_TOKENS)
    captions = {"name": "nli-samples", "train": "mnli-matched", "test": "snli-test"}
    judged_on = windows(build("dataset", captions).texts().test.texts, JUDGED_TOKENS)

    @torch.no_grad()
    def log_perplexity(model):
        return float(
            torch.stack([model(ids, labels=ids).loss for ids in judged_on.split(2)]).mean()
        )

    healthy = log_perplexity(original)
    header("bits", "healthy", "faulty", "healed", "rise removed %", "size %", "fit, CPU s")
    for bits in (4, 3):
        faulty = sh.with_fault(original, {"name": "rounding", "bits": bits, "group": 64})
        healed, seconds = timed(sh.heal, faulty, {"input_ids": fitted_on}, reference=original)
        before, after = log_perplexity(faulty), log_perplexity(healed)
        figures = (f"{value:.3f}" for value in (healthy, before, after))
        removed = 100 * (before - after) / (before - healthy)
        row(bits, *figures, f"{removed:.0f}", size_of(healed), f"{seconds:.0f}")


PARTS = {
    part.__name__: part for part in (faults, budgets, photographs, baselines, other_ways, language)
}


def main():
    options = parser(__doc__)
    options.add_argument("--outside", type=Path, help="the folder of others' data")
    options.add_argument("--model", action="append", help="of the photographs' models, this one")
    options.set_defaults(samples=1000)
    given = options.parse_args()
    for name in given.names or PARTS:
        PARTS[name](given)


if __name__ == "__main__":
    main()
