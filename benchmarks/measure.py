"""What the benchmarks share: arguments, and measuring passes, time and memory."""

import argparse
import multiprocessing
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from pyautoattack import AutoAttack

import selfhealing as sh
from benchmarks.subjects import MODELS
from selfhealing._internal.torch import fast
from selfhealing.harness.evaluation.judge import Judge


def parser(description):
    found = argparse.ArgumentParser(description=description)
    found.add_argument("names", nargs="*", help="run only the rows whose name holds one of these")
    found.add_argument("--samples", type=int, default=500)
    found.add_argument("--models", type=Path, default=MODELS)
    found.add_argument("--device", default="cpu")
    found.add_argument("--no-autoattack", action="store_true", help="leave out the slow part")
    return found


def wanted(name, names):
    return not names or any(each in name for each in names)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def percent(share):
    """An interval as a table's cell."""
    return "" if share is None else str(share).replace("%", "")


def header(*columns):
    row(*columns)
    row(*["---"] * len(columns))


@dataclass
class Cost:
    forward: int = 0
    backward: int = 0
    wall: float = 0.0
    cpu: float = 0.0


@contextmanager
def counted(model):
    """Count the samples that pass through `model` either way, whoever calls it."""
    cost = Cost()

    def backward(gradient):
        cost.backward += len(gradient)

    def forward(_module, _inputs, output):
        cost.forward += len(output)
        if output.requires_grad:
            output.register_hook(backward)

    wall, cpu = time.perf_counter(), time.process_time()
    with model.register_forward_hook(forward):
        yield cost
    cost.wall, cost.cpu = time.perf_counter() - wall, time.process_time() - cpu


def progress(model, data, **options):
    """Evaluate in float32, and return the result and its curve.

    The curve has (CPU seconds, robust accuracy) whenever the judge confirms more, and at the end.
    """
    falls, keep, start = [], Judge.keep, time.process_time()

    def noting(judge, *arguments):
        alive = len(judge.alive)
        keep(judge, *arguments)
        if fell := alive - len(judge.alive):
            falls.append((time.process_time() - start, fell))

    with (
        mock.patch.object(fast, "has_bfloat16", return_value=False),
        mock.patch.object(Judge, "keep", noting),
    ):
        result = sh.evaluate(model, data, **options)
    robust, points = result.clean.value, []
    for seconds, fell in falls:
        points.append((seconds, robust := robust - fell / len(data[0])))
    assert abs(robust - result.robust.value) < 1e-4
    return result, [*points, (time.process_time() - start, robust)]


def seconds_to(robust, points):
    """When a curve first reached this robust accuracy, or None if it never did."""
    return min((seconds for seconds, value in points if value <= robust + 1e-4), default=None)


def in_own_process(work, *arguments):
    """The result of `work`, and the peak memory in MiB of a process that does nothing else."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_with_peak, (work, arguments))


def _with_peak(work, arguments):
    result = work(*arguments)
    # Unlike getrusage's figure, Linux's VmHWM doesn't inherit the parent's peak.
    status = Path("/proc/self/status").read_text()
    return result, int(status.partition("VmHWM:")[2].split()[0]) / 1024


def autoattack_survivors(model, inputs, labels, norm, eps):
    """Per sample, whether the model is right after pyautoattack's `standard` version."""
    attack = AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device=inputs.device)
    found, _ = attack.run_standard_evaluation(inputs, labels, batch_size=128)
    with torch.no_grad():
        return (model(found).argmax(1) == labels) & (model(inputs).argmax(1) == labels)
