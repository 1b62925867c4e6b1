"""Preparing the correction of a user's estimator: honest scores, and who each row may be.

- **The correction** is linear in the scores, in the chance that a row is of each group, and in
  their products. That chance comes from a model of our own on the columns that the estimator reads,
  which is linear unless you give `hidden`. With `group_is_feature=True` the group is known, and
  each can get its own threshold. Predictions are deterministic either way.
- **The estimator** gets `X` as you gave it, less the group's columns unless they are allowed, and
  classes as numbers from 0. It is fitted four times: once on the training rows, and on three folds
  of them, so that the correction learns from scores that aren't overfitted. It never sees the
  held-out rows. Weights reach it too.
- **A fitted estimator** stays as it is if you wrap it in `sklearn.frozen.FrozenEstimator`. Nothing
  is then met until you say, with `fit(..., independent=True)`, that none of the rows were used to
  fit or tune it. Rows that it fits as only its training rows would are refused all the same. That
  check can miss a heavily regularised model, a few hundred rows, or a mixture of old and new ones.
- **`save`** writes the correction alone. Keep `estimator_` in your usual way. `load_models` knows
  it again by its scores on 64 made-up rows. If it can't score any that we can make up, a hash of
  its fitted numbers takes their place, which a new version of its library may change.

Requirements must be ones that an audit can judge. If the estimator's input is raw text, there is no
column to guess the group from, and the correction can only move one threshold.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.frozen import FrozenEstimator
from torch import Tensor, nn

from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.tables.encoders import NoColumns
from selfhealing._internal.tables.encoding import column_key
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.measurement import ConstrainedTask
from selfhealing.api.requirements import Constraint, Part, Task, needs_inputs
from selfhealing.harness.requirements.corrected import CorrectedModel
from selfhealing.harness.requirements.features import (
    DenseRows,
    with_days,
    with_inputs,
    with_source,
)
from selfhealing.harness.requirements.fitting import trainer_of
from selfhealing.harness.requirements.held_out import one_each
from selfhealing.harness.requirements.scorer import Scorer, rows_at
from selfhealing.harness.requirements.seen_rows import looks_fitted_on
from selfhealing.harness.requirements.table_defaults import membership_defaults
from selfhealing.harness.requirements.table_model import TableModel, TableNetwork
from selfhealing.harness.requirements.tasks import SparseRows

_LEAST_SPREAD = 0.02
_MOST_SAMPLED = 5000
"""Rows enough to show each column's range and its common values."""


def check_correctable(constraints: Sequence[Constraint]) -> None:
    """Refuse any constraint that a correction of an estimator's scores can't meet."""
    for constraint in constraints:
        if needs_inputs(constraint):
            name = describe("constraint", constraint)["name"]
            raise InputError(f"{name} runs a model on its inputs, and a correction has only scores")


def honest_scores(
    scorer: Scorer, rows: Any, task: Task, people: Tensor, corrected: bool
) -> tuple[Scorer, Tensor]:
    """The fitted estimator and, by id, scores of rows that it hadn't seen if it is `corrected`."""
    if isinstance(scorer.estimator, FrozenEstimator):
        return scorer, scorer.scores(rows)
    final, ids = scorer.fitted(rows, task.train), task.train.samples.ids
    scores = torch.zeros(rows.shape[0], len(scorer.classes) or 1, dtype=torch.float64)
    if task.held_out is not None:
        scores[task.held_out.samples.ids] = final.scores(rows_at(rows, task.held_out.samples.ids))
    if corrected:
        scores[ids] = scorer.cross_fitted(rows, task.train, people[ids])
    else:
        scores[ids] = final.scores(rows_at(rows, ids))
    return final, scores


def refuse_seen_rows(scores: Tensor, rows: Any, task: Task, people: Tensor) -> None:
    ids = torch.cat([each.samples.ids for each in (task.train, task.held_out) if each])
    ids = ids[one_each(people[ids])]  # copies' residuals agree, wherever they were drawn
    features: Any = None
    with suppress(NoColumns):
        source = with_inputs(task, rows, people, [], False)[0].train.samples.source
        features = (
            source.matrix[ids.numpy()] if isinstance(source, SparseRows) else source[ids].numpy()
        )
    if looks_fitted_on(scores[ids], task.train.samples.labels[ids], features):
        raise InputError(
            "the frozen estimator fits these rows as only its training rows would: give rows "
            "that it never saw, or give it unfrozen so that a copy is fitted"
        )


def sample_of(rows: Any, task: Task, people: Tensor) -> Any:
    """Draw training rows, one for each person, from which to make up others."""
    ids = task.train.samples.ids
    ids = ids[one_each(people[ids])]
    order = np.random.default_rng(0).permutation(len(ids))
    return rows_at(rows, ids[order[:_MOST_SAMPLED]])


def columns_read(
    rows: Any, read: Collection[str], positions: list[int], within: str | None
) -> tuple[Any, list[int]]:
    """Keep the columns that are `read`, the groups' and `within`. Give the groups' new positions.

    A column that the user kept from the estimator must neither sway a decision nor be saved.
    """
    if not isinstance(rows, pd.DataFrame):
        return rows, positions
    groups = list(rows.columns[positions])
    wanted = {*read, *groups, *([] if within is None else [within])}
    keys = set(map(column_key, wanted))
    kept = [name for name in rows.columns if column_key(name) in keys]
    return rows[kept], [kept.index(name) for name in groups]


def membership_model(
    task: Task, rows: Any, people: Tensor, positions: list[int], seen: bool, hidden: Sequence[int]
) -> TableModel | None:
    """A model of the cell that a row is in: its group, its stratum and its previous decision."""
    part = task.train
    columns = [each for each in (part.groups, part.strata, part.previous) if each is not None]
    if not columns:
        return None
    kinds, cells = torch.stack(columns, 1).unique(dim=0, return_inverse=True)
    labels = cells.new_zeros(rows.shape[0]).index_copy_(0, part.samples.ids, cells)
    names = tuple(map(str, range(len(kinds))))
    own = Task(Part(Samples(torch.zeros(0), labels, part.samples.ids)), classes=names)
    if seen and len(columns) == 1 and isinstance(rows, pd.DataFrame):  # nothing is left to guess
        rows, positions = rows.iloc[:, positions], list(range(len(positions)))
    try:
        own, factors = with_inputs(own, rows, people, positions, seen)
    except NoColumns:
        return None
    network = TableNetwork([len(own.columns) or rows.shape[1], *hidden, max(2, len(kinds))])
    trainer_of("primal-dual", (), {}, membership_defaults(own, not hidden))[0].train(
        network, ConstrainedTask(own)
    )
    return TableModel(network.taking_unscaled(factors), own.encoding, names)


def usual_chances(membership: TableModel | None, rows: Any, task: Task) -> Tensor:
    if membership is None:
        return torch.zeros(2, 0)
    chances = membership.scores(with_days(rows_at(rows, task.train.samples.ids))).softmax(1)
    spread = (2 * chances.std(0).max()).clamp(min=_LEAST_SPREAD)
    return torch.stack([chances.mean(0), spread.expand(chances.shape[1])])


def on_scores(
    model: CorrectedModel, scores: Tensor, rows: Any, task: Task
) -> tuple[CorrectedModel, Task]:
    """`model` with a correction that changes nothing yet, and `task` with that one's inputs."""
    features, blank = model.features(scores, rows), model.network
    network = TableNetwork(
        [features.shape[1], blank.widths[-1]], float(blank.mean), float(blank.scale)
    )
    nn.init.eye_(network.get_parameter("layers.0.weight"))
    return replace(model, network=network), with_source(task, DenseRows(features))
