"""What monitoring costs: the time of a pass, and the memory after a long stream."""

import re
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

import selfhealing as sh
from benchmarks.measure import header, row
from benchmarks.monitor_alarms import CLEAN, images
from benchmarks.real_sizes import model_of
from benchmarks.resnet_healing import resnet


def ratio(model, call, batches, rounds):
    """Return the median ratio of CPU times, over rounds that each take all of `batches`."""

    def seconds(function):
        start = time.process_time()
        for batch in batches:
            function(batch)
        return time.process_time() - start

    return f"{median(seconds(call) / seconds(model) for _ in range(rounds)):.2f}"


def pass_times(name, model, clean, x, sizes, rounds):
    for size in sizes:
        monitor = sh.Monitor(model, clean, task="classes")
        calls = monitor, lambda batch, monitor=monitor: (monitor(batch), monitor.status())
        row(name, size, *(ratio(model, call, x.split(size), rounds) for call in calls))


def resident_megabytes():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


@torch.no_grad()
def memory():
    """Half of the stream is under an alarm."""
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 5)).eval()
    monitor = sh.Monitor(model, (rows := torch.randn(1000, 20), model(rows).argmax(1)))
    for count in range(100, 1_000_001, 100):
        monitor(torch.randn(100, 20) + (count // 50_000) % 2)
        if count in (10_000, 1_000_000):
            print(f"After {count:,} samples, the process has {resident_megabytes():.1f} MB.")


@torch.no_grad()
def main():
    torch.manual_seed(0)
    memory()  # first, since a large model leaves free memory that would hide any growth
    x, y = images()
    header("model", "batch", "pass", "pass and `status()`")
    pass_times("ResNet-20", resnet(), (x[CLEAN], y[CLEAN]), x[:320].contiguous(), (64, 1), 3)
    large = nn.functional.interpolate(x[:116].contiguous(), 224, mode="bilinear")
    pass_times("ResNet-50 at 224 pixels", model_of("ResNet-50"), large[:100], large[100:], (16,), 3)


if __name__ == "__main__":
    main()
