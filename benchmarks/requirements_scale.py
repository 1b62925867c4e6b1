"""The time and memory of `ConstrainedClassifier.fit` on Adult's rows, resampled to any number.

python -m benchmarks.requirements_scale
"""

import time
import warnings
from pathlib import Path

import torch

import selfhealing as sh
from benchmarks.measure import in_own_process
from selfhealing._internal.registry.lookup import build


def fit(rows):
    """CPU seconds, the verdict, and the MiB in use before `fit`."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    frame = build("dataset", "adult").frame().sample(rows, replace=True, random_state=0)
    labels, wanted = frame.pop("income"), [{"name": "demographic-parity", "level": 0.02}]
    model = sh.ConstrainedClassifier(wanted, groups="sex").fit(frame[:1000], labels[:1000])
    before = int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024
    start = time.process_time()
    result = model.fit(frame, labels).result_
    return time.process_time() - start, result.status, before


if __name__ == "__main__":
    print("| rows | CPU s | peak MiB | added by fit | verdict |")
    for size in (100_000, 1_000_000):
        (seconds, status, before), peak = in_own_process(fit, size)
        print(f"| {size:,} | {seconds:.1f} | {peak:,.0f} | {peak - before:,.0f} | {status} |")
