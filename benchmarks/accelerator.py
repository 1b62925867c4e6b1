"""Check all that needs a GPU, and write one results file. It is meant to take under ten minutes.

    python -m benchmarks.accelerator --device cuda --out gpu.json

It runs the device tests, the suite beside AutoAttack on the ResNet-20 in `SELFHEALING_MODELS`, and
the monitor and the default heal on a ResNet-50. The pictures are crops of scikit-image's
photographs, so the figures show that each job works and how long it takes, and no accuracy. A part
that fails is recorded and stops no other, and the exit status is then 1.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import traceback
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import selfhealing as sh
from benchmarks.measure import autoattack_survivors
from benchmarks.subjects import REPORTED, wong_cnn
from selfhealing.api.scores import class_scores

PHOTOGRAPHS = "astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"


def crops(count, side):
    pictures = [
        torch.tensor(np.array(Image.open(files("skimage.data") / name))).permute(2, 0, 1) / 255
        for name in PHOTOGRAPHS
    ]

    def crop(picture):
        size = int(torch.randint(150, 300, ()))
        top, left = (int(torch.randint(length - size, ())) for length in picture.shape[1:])
        part = picture[None, :, top : top + size, left : left + size]
        return functional.interpolate(part, side, mode="bilinear", antialias=True).clamp(0, 1)

    return torch.cat([crop(pictures[number % len(pictures)]) for number in range(count)])


@cache
def large_case(toy, untrained, device):
    """Return a model of pictures, with clean ones to fit on and others to try it on."""
    if toy:
        model = wong_cnn(3, 16)
    elif untrained:
        from transformers import ResNetConfig, ResNetForImageClassification

        model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    else:
        model = sh.pretrained("microsoft/resnet-50")
    pictures = crops(*((400, 16) if toy else (2200, 224)))
    return model.eval().to(device), pictures[:-200], pictures[-200:].to(device)


def noisy(pictures):
    return (pictures + 0.2 * torch.randn_like(pictures)).clamp(0, 1)


def device_tests(given):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "device"]
    command += ["--collect-only", "tests/test_devices.py"] if given.toy else []
    environment = {**os.environ, "SELFHEALING_TEST_DEVICE": given.device}
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    return {"summary": done.stdout.splitlines()[-1]}


def suite(given):
    if given.toy:
        model, x, eps = wong_cnn(3, 16).eval(), crops(4, 16), 0.3
        y = model(x).argmax(1)
    else:
        model, data = (subject := REPORTED[-1]).load()
        (x, y), eps = subject.test(data), subject.eps
    model, x, y = (
        model.to(given.device).requires_grad_(False),
        x.to(given.device),
        y.to(given.device),
    )
    start = time.perf_counter()
    ours = sh.evaluate(model, (x, y), eps=eps).robust.value
    middle = time.perf_counter()
    theirs = float(autoattack_survivors(model, x, y, "linf", eps).float().mean())
    seconds = {"our_seconds": middle - start, "autoattack_seconds": time.perf_counter() - middle}
    assert ours <= theirs + 1e-6, f"the suite leaves {ours:.1%}, and AutoAttack {theirs:.1%}"
    return {"robust": ours, "autoattack_robust": theirs, **seconds}


def monitor(given):
    model, clean, new = large_case(given.toy, given.untrained, given.device)
    watching, alarms = sh.Monitor(model, clean[:1000], task="classes"), []
    with torch.no_grad():
        for stream in (new, noisy(new)):
            for batch in stream.split(50):
                watching(batch)
            alarms.append(watching.status().alarm)
    assert alarms == [False, True], f"the alarms on clean and on noisy pictures are {alarms}"
    return {"status": str(watching.status())}


def heal(given):
    model, clean, new = large_case(given.toy, given.untrained, given.device)
    brief = {"trainer": {"samples": 64}, "max_drop": 0.9} if given.toy else {}
    healed, damaged = sh.heal(model, clean, task="classes", **brief), noisy(new)

    @torch.no_grad()
    def answers(network, pictures):
        scores = torch.cat([class_scores(network(batch)) for batch in pictures.split(50)])
        assert scores.isfinite().all()
        return scores.argmax(1)

    wanted, networks = answers(model, new), {"plain": model, "healed": healed}
    return {
        f"{name}_answers_kept_under_noise": float(
            answers(network, damaged).eq(wanted).float().mean()
        )
        for name, network in networks.items()
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("accelerator.json"))
    parser.add_argument("--untrained", action="store_true", help="download no weights")
    parser.add_argument("--toy", action="store_true", help="tiny models, to test this script")
    given = parser.parse_args(arguments)
    is_cuda = torch.device(given.device).type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    name = torch.cuda.get_device_name(given.device) if is_cuda else given.device
    parts = {}
    results = {"device": name, "torch": torch.__version__, "parts": parts}
    results |= {"toy": given.toy, "untrained": given.untrained}
    for part in (device_tests, suite, monitor, heal):
        torch.manual_seed(0)
        start = time.perf_counter()
        try:
            figures = {"passed": True, **part(given)}
        except Exception:
            figures = {"passed": False, "error": traceback.format_exc()}
        parts[part.__name__] = {**figures, "seconds": round(time.perf_counter() - start, 1)}
        given.out.write_text(json.dumps(results, indent=1) + "\n")
    return int(not all(part["passed"] for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
