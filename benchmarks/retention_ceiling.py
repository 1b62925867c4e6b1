"""What the best even-handed line can expect on unseen users of `retention-blobs`.

    python -m benchmarks.retention_ceiling

The horizontal line is right on 75% of each group, and no line gives both more. It is deployed on
fresh draws of the users, under the constants that were fitted to the paper's ERM column.
"""

import torch

from selfhealing._internal.registry.lookup import build
from selfhealing.api.retention import density_loss
from selfhealing.datasets.tables.blobs import TwoBlobs
from selfhealing.harness.core.stats import Interval
from selfhealing.harness.retention.population import Population
from selfhealing.harness.retention.simulator import RetentionSystem

HORIZON, DRAWS, EPISODES = 50, 100, 2

if __name__ == "__main__":
    table = TwoBlobs(angles=(45, -45), distance=0, size=1_000_000).table()
    for users in (1000, 10_000):
        losses = []
        for seed in range(DRAWS):
            drawn = Population.drawn(table.test, table.groups, users, {}, seed)
            above = drawn.users.features[:, table.columns.index("y")] > 0
            right = above == (drawn.users.labels == table.classes.index("above"))
            system = RetentionSystem(drawn, build("dynamics", "word-of-mouth"), HORIZON, seed)
            ends = system.trajectories([right] * HORIZON, EPISODES)[-1]
            losses.append(density_loss(ends, drawn.sizes).mean())
        print(f"{users:,} users in each group: {Interval.of_mean(torch.stack(losses))}")
