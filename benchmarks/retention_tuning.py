"""Picks each policy's best of the six settings in retention-tuning.toml, for one experiment.

Usage: python benchmarks/retention_tuning.py retention-blobs [POLICY...]

Settings are scored on held-out users. The users and episodes are another draw than the
experiment's own, and no test row has a say.
"""

import sys
from pathlib import Path

from selfhealing._internal.registry.lookup import describe
from selfhealing.api.retention import density_loss
from selfhealing.harness.retention.study import trials
from selfhealing.harness.runs.runner import read_experiment
from selfhealing.harness.runs.source import locate


def main(name, *wanted):
    tuning = read_experiment(Path(__file__).with_name("retention-tuning.toml"))
    overrides = [f"data.seed={tuning.seed}"] if "blobs" in name else []
    experiment = read_experiment(locate(name), overrides)
    kept = {key: getattr(tuning, key) for key in ("seed", "seeds", "episodes", "yardstick")}
    settings = [each for each in tuning.policies if getattr(each, "credit", "") != "user"]
    experiment = experiment.model_copy(update={**kept, "policies": settings})
    losses = {}
    for _, trial in trials(experiment, experiment.data.table()):
        policy = describe("policy", trial.policy)["name"]
        if trial.dynamics == experiment.dynamics[0] and policy in (wanted or [policy]):
            ends = trial().tensors["held_out"]
            loss = density_loss(ends, trial.held_out.sizes).mean().item()
            losses.setdefault(policy, {}).setdefault(trial.policy, []).append(loss)
    for policy, tried in losses.items():
        means = {setting: sum(each) / len(each) for setting, each in tried.items()}
        best = min(means, key=means.get).model_dump(exclude_unset=True)
        print(policy, best, [round(each, 3) for each in means.values()])


if __name__ == "__main__":
    main(*sys.argv[1:])
