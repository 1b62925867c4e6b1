"""`optimal-control` with its defaults beside the best fixed model, on a grid with collapses.

The grid was fixed before any policy ran on it, and its draw of the blobs is used nowhere else.
"""

from itertools import product

from selfhealing.api.options import parse
from selfhealing.harness.retention.experiment import Retention
from selfhealing.harness.retention.metrics import summary
from selfhealing.harness.retention.study import trials

BLOBS = [((30, -30), 0), ((45, -45), 0), ((90, -90), 0), ((60, -15), 4)]
GENTLE = {"steepness": 40, "stay_low": 0.9, "join_low": 0.045, "join_high": 0.145}
DYNAMICS = {
    "bernoulli": "bernoulli",
    "harsh bernoulli": {"name": "bernoulli", "stay_right": 1, "stay_wrong": 0.1, "comeback": 0.05},
    "three-strikes": "three-strikes",
    "word-of-mouth": "word-of-mouth",
    "threshold 0.71": {"name": "word-of-mouth", "threshold": 0.71},
    "gentle": {"name": "word-of-mouth", "threshold": 0.71, **GENTLE},
}
SHARED = {"kind": "retention", "seed": 2000, "seeds": 2, "horizon": 50, "episodes": 32}


def losses(angles, distance, dynamics):
    data = {"name": "two-blobs", "angles": angles, "distance": distance, "seed": SHARED["seed"]}
    given = {**SHARED, "data": data, "dynamics": dynamics, "policies": ["erm", "optimal-control"]}
    experiment, fits = parse(Retention, given), {}
    for (_, policy), trial in trials(experiment, experiment.data.table()):
        fits.setdefault(policy, []).append(trial())
    rows = [summary(each, trial) for each in fits.values()]
    return [row["loss"]["value"] for row in rows], [row["unseen_loss"]["value"] for row in rows]


if __name__ == "__main__":
    print("angles, dynamics: erm / optimal-control / best fixed (the same on unseen users)")
    for (angles, distance), (name, dynamics) in product(BLOBS, DYNAMICS.items()):
        met, unseen = (
            " / ".join(f"{x:.3f}" for x in part) for part in losses(angles, distance, dynamics)
        )
        print(f"{angles}, {name}: {met} ({unseen})", flush=True)
