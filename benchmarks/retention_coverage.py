"""How often the 95% intervals of `from-log` hold the constants behind a simulated log."""

import runpy
import tempfile
from pathlib import Path

import numpy as np

from selfhealing.plugins.dynamics.from_log import FromLog

TESTS = runpy.run_path(str(Path(__file__).parents[1] / "tests/plugins/dynamics/test_from_log.py"))

if __name__ == "__main__":
    for form, truth, logs in (
        ("bernoulli", TESTS["OWN"], 100),
        ("word-of-mouth", TESTS["SHARED"], 15),
    ):
        held = []
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(logs):
                path = Path(folder) / "log.csv"
                TESTS["simulated_log"](truth, 300, 20, seed).to_csv(path, index=False)
                fit = FromLog(path=path, form=form, resamples=100).fit()
                for name, value in truth.items():
                    drawn = [getattr(each, name) for each in fit.resamples]
                    low, high = np.quantile(drawn, [0.025, 0.975])
                    held.append(low <= value <= high)
        print(f"{form}: {sum(held)} of {len(held)} intervals")
