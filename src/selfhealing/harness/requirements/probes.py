"""How a saved correction knows its estimator again, without a row of the user's."""

import pickle
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from io import BytesIO
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyarrow import ArrowException
from scipy import sparse
from torch import Tensor

from selfhealing.api.errors import InputError, brief
from selfhealing.harness.core.identity import digest
from selfhealing.harness.core.storage import Record
from selfhealing.harness.requirements.made_up_rows import ROWS, made_up_frame, made_up_matrix
from selfhealing.harness.requirements.scorer import Form, Scorer

_OTHER = "this isn't the estimator that the correction was fitted to"
_TOLERANCE = 1e-5
"""As a share of the largest score. It allows for another processor or version of a library."""
_LONG_TEXT = 1000
"""A longer string inside an estimator is a fitted model, as LightGBM's is, and no setting."""


@dataclass(frozen=True)
class Probes:
    """Made-up rows, whose scores stand for the estimator.

    `rows` is None if it can't score any that we can make up, as when it parses an address, or gives
    them all one score. A hash of its fitted numbers then stands for it.
    """

    rows: Any

    @classmethod
    def like(cls, sample: Any, scorer: Scorer, ignored: Collection[str]) -> "Probes":
        """Make them up from `sample`, which has one row for each person."""
        if scorer.form == "sparse":
            rows = made_up_matrix(sample)
        else:
            rows = made_up_frame(
                sample[scorer.columns],
                ignored,
                scorer.form == "texts",
                lambda frame: scorer.tried(frame) is not None,
            )
        scores = scorer.tried(rows)
        return cls(None if scores is None or (scores == scores[0]).all() else rows)

    def record(self, scorer: Scorer) -> Record:
        if self.rows is None:
            return Record({}, {"made up": True, "fitted numbers": _hashed(scorer.estimator)})
        tensors = {"probes": _packed(self.rows), "probe scores": scorer.scores(self.rows)}
        return Record(tensors, {"made up": True, "width": self.rows.shape[1]})

    @classmethod
    def checked(
        cls, tensors: Mapping[str, Tensor], notes: Mapping[str, Any], scorer: Scorer
    ) -> "Probes":
        """Read them from a file, and refuse an estimator that isn't theirs."""
        if "fitted numbers" in notes:
            if _hashed(scorer.estimator) != notes["fitted numbers"]:
                raise InputError(f"{_OTHER}: its fitted numbers differ")
            return cls(None)
        rows = _unpacked(tensors["probes"], scorer.form, notes["width"])
        try:
            scores, known = scorer.scores(rows), tensors["probe scores"]
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise InputError(f"{_OTHER}: {brief(error)}") from None
        if (scores - known).abs().max() > _TOLERANCE * known.abs().max():
            raise InputError(f"{_OTHER}: its scores differ")
        # Versions up to 0.2.0 stored real cells, which must not reach the next file.
        return cls(rows) if notes.get("made up") else cls.like(rows, scorer, scorer.ignored(rows))


def _packed(rows: Any) -> Tensor:
    """Write `rows` as the bytes of a Parquet file, which keeps the columns' types."""
    if not isinstance(rows, pd.DataFrame):
        cells = rows.tocoo()
        rows = pd.DataFrame({"value": cells.data, "row": cells.row, "column": cells.col})
    try:
        return torch.frombuffer(bytearray(rows.to_parquet()), dtype=torch.uint8)
    except ArrowException as error:
        raise InputError(f"a column of X mixes types, and can't be saved: {brief(error)}") from None


def _unpacked(content: Tensor, form: Form, width: int) -> Any:
    frame = pd.read_parquet(BytesIO(content.numpy().tobytes()))
    if form != "sparse":
        return frame
    return sparse.csr_array((frame["value"], (frame["row"], frame["column"])), (ROWS, width))


def _hashed(estimator: Any) -> str:
    """Hash the arrays that `estimator` holds at any depth. Pickle only serves to walk it."""
    hashes = set[str]()

    class Walker(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if isinstance(part, np.ndarray) and not part.dtype.hasobject:
                # A tree's nodes are records, and the padding between their fields is arbitrary.
                fields = [part[name] for name in part.dtype.names or ()] or [part]
                hashes.add(digest(fields))
            elif isinstance(part, bytearray) or (isinstance(part, str) and len(part) > _LONG_TEXT):
                hashes.add(digest(part))
            elif not isinstance(part, FunctionType | type):
                return None
            return 0

    Walker(BytesIO()).dump(estimator)
    return digest(sorted(hashes))
