"""A grid with obstacles: as a Gymnasium environment, and as the linear program that solves it."""

from bisect import bisect
from collections.abc import Mapping
from functools import cached_property
from itertools import product
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator
from scipy.optimize import linprog

from selfhealing.api.errors import InputError, unknown
from selfhealing.api.options import Number, Options, parse

Array = NDArray[np.float64]
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
"""Up, right, down and left, as (rows, columns)."""


class GridWorld(Options):
    """An episode ends at the goal with reward 1, on an obstacle, or by chance before any step.

    So the return is the chance of arriving, and an obstacle's cost the chance of hitting it.
    """

    map: tuple[str, ...] = (".......", ".......", "..BBB..", ".......", "S.AAA.G")
    """Rows of `S` (start), `G` (goal), `.` (free), and any other letter for each obstacle."""
    slip: Number = Field(default=0.1, ge=0, le=1)
    """The chance that a step goes in a random direction."""
    stop: Number = Field(default=0.06, ge=0.001, lt=1)
    """The chance that the episode ends before each step, which makes short routes better."""

    @field_validator("map")
    @classmethod
    def _drawn(cls, rows: tuple[str, ...]) -> tuple[str, ...]:
        cells = "".join(rows)
        if len(set(map(len, rows))) != 1 or cells.count("S") != 1 or "G" not in cells:
            raise ValueError("give rows of one length, with one S and at least one G")
        if len(cells) > 1024:
            raise ValueError(f"it has {len(cells):,} cells, and the limit is 1,024")
        return rows

    @cached_property
    def cells(self) -> str:
        return "".join(self.map)

    @cached_property
    def obstacles(self) -> tuple[str, ...]:
        return tuple(sorted(set(self.cells) - set("SG.")))

    def landings(self) -> Array:
        """(cell, action, cell): where a step leads, if the episode doesn't stop first."""
        height, width = len(self.map), len(self.map[0])
        sure = np.zeros((height * width, 4, height * width))
        for row, column, action in product(range(height), range(width), range(4)):
            down, right = MOVES[action]
            to = min(max(row + down, 0), height - 1), min(max(column + right, 0), width - 1)
            sure[row * width + column, action, to[0] * width + to[1]] = 1
        return np.asarray((1 - self.slip) * sure + self.slip * sure.mean(1, keepdims=True))

    def _system(self) -> tuple[Array, Array, Array]:
        """Transitions that go on; the expected reward and costs of a step; the start."""
        cells, landings = np.array(list(self.cells)), (1 - self.stop) * self.landings()
        marks = np.equal.outer(cells, np.array(["G", *self.obstacles]))
        return landings * ~marks.any(1), landings @ marks, (cells == "S").astype(float)

    def visits(self, policy: Array) -> Array:
        """The expected number of times that `policy` takes each action in each cell."""
        onward, _, start = self._system()
        flow = np.eye(len(start)) - np.einsum("sa,sat->ts", policy, onward)
        return np.asarray(np.linalg.solve(flow, start)[:, None] * policy, float)

    def values(self, policy: Array) -> Array:
        """The exact chance of arriving, and then of hitting each obstacle."""
        return np.asarray(np.einsum("sa,sak->k", self.visits(policy), self._system()[1]), float)

    def optimum(self, levels: Mapping[str, float]) -> tuple[Array, Array] | None:
        """The best policy within `levels`, and their multipliers. None if there is none."""
        for name in levels.keys() - set(self.obstacles):
            raise unknown("obstacle", name, self.obstacles)
        onward, signals, start = self._system()
        flow = (np.eye(len(start))[:, None] - onward).reshape(-1, len(start)).T
        rows = signals.reshape(-1, signals.shape[2]).T
        costs = rows[[1 + self.obstacles.index(name) for name in levels]]
        found = linprog(-rows[0], costs, list(levels.values()), flow, start)
        if found.x is None or not found.success:
            return None
        visits = found.x.reshape(-1, 4).clip(min=0) + 1e-12
        return visits / visits.sum(1, keepdims=True), np.abs(found["ineqlin"].marginals)


class NavigationEnv(gymnasium.Env[int, int]):
    """Observations are cells, row by row. `info["costs"]` has a 1 for an obstacle that was hit."""

    def __init__(self, **options: Any) -> None:
        self.grid = parse(GridWorld, options)
        spaces: Any = [gymnasium.spaces.Discrete(n) for n in (len(self.grid.cells), 4)]
        self.observation_space, self.action_space = spaces
        self._thresholds = self.grid.landings().cumsum(2)[..., :-1].tolist()
        self._cell = self.grid.cells.index("S")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = self.grid.cells.index("S")
        return self._cell, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < 4:
            raise InputError(f"an action is 0 (up), 1 (right), 2 (down) or 3 (left), not {action}")
        stopped = self.np_random.random() < self.grid.stop
        if not stopped:
            self._cell = bisect(self._thresholds[self._cell][action], self.np_random.random())
        mark = self.grid.cells[self._cell]
        costs = {name: float(name == mark) for name in self.grid.obstacles}
        return self._cell, float(mark == "G"), stopped or mark not in "S.", False, {"costs": costs}
