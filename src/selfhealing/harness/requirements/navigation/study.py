"""The navigation experiment: learnt policies beside the linear program's."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import pandas as pd

from selfhealing.harness.core.storage import Record
from selfhealing.harness.requirements.navigation.grid import Array, GridWorld, NavigationEnv
from selfhealing.harness.requirements.navigation.policy import SafePolicyOptions, train_policy
from selfhealing.harness.runs.folder import Run


class Navigation(GridWorld, SafePolicyOptions):
    """The grid, the most that the chance of hitting each obstacle may be, and how to learn."""


def safety_study(
    task: Navigation, penalties: Sequence[float], confidence: float | None, seed: int, run: Run
) -> dict[str, Any]:
    best = task.optimum(task.levels)
    weights = {"primal-dual": task.penalty}
    weights |= {f"penalty {w:g}" if w else "unconstrained": w for w in penalties}
    settings = [
        {**task.model_dump(), "penalty": weight, "confidence": confidence}
        for weight in weights.values()
    ]
    jobs = [(partial(_fit, each, seed), [each, seed]) for each in settings]
    records = run.store.fetch_all(jobs, "Learning each policy")
    rows = [
        {"data": "", "trainer": title, "curve": "penalties" if at else "", **record.notes["row"]}
        for at, (title, record) in enumerate(zip(weights, records, strict=True))
    ]
    run.write_json("history.json", [record.notes["history"] for record in records])
    run.write_samples(pd.DataFrame())
    optimum = None
    if best is not None:
        multipliers = dict(zip(task.levels, best[1].tolist(), strict=True))
        optimum = {**_exact(task, best[0]), "multipliers": multipliers}
    return {"rows": rows, "map": task.map, "optimum": optimum}


def _exact(grid: GridWorld, policy: Array) -> dict[str, Any]:
    reward, *costs = grid.values(policy).tolist()
    tables = {"policy": policy.tolist(), "visits": grid.visits(policy).tolist()}
    return {"reward": reward, "costs": dict(zip(grid.obstacles, costs, strict=True)), **tables}


def _fit(settings: dict[str, Any], seed: int) -> Record:
    env = NavigationEnv(**{key: settings[key] for key in GridWorld.model_fields})
    start = time.process_time()
    result = train_policy(
        env,
        seed=seed,
        confidence=settings["confidence"],
        **{k: settings[k] for k in SafePolicyOptions.model_fields},
    )
    row = {
        "requirements": [asdict(each) for each in result.requirements],
        "reward": asdict(result.reward),
        "exact": _exact(env.grid, result.policy),
        "met": result.met,
        "confidence": result.confidence,
        "verdict": result.verdict,
        "learnt": settings["penalty"] is None,
        "seconds": time.process_time() - start,
    }
    return Record(notes={"row": row, "history": result.history.to_dict("list")})
