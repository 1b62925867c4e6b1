"""Made-up rows, by whose scores a saved correction knows its estimator again."""

from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyarrow import ArrowException
from scipy import sparse
from torch import Tensor

from selfhealing.api.errors import InputError, brief
from selfhealing.harness.kinds.requirements.scorer import Form

_PROBES = 64


def probe_rows(rows: Any) -> Any:
    """Each cell is drawn from its column on its own, so that no row is a person's."""
    random = np.random.default_rng(0)
    if isinstance(rows, pd.DataFrame):
        drawn = (c.iloc[random.integers(len(c), size=_PROBES)] for _, c in rows.items())
        return pd.concat([each.reset_index(drop=True) for each in drawn], axis=1)
    cells = rows[random.integers(rows.shape[0], size=_PROBES)].tocoo()
    places = (random.permutation(cells.row), cells.col)
    return sparse.csr_array((cells.data, places), cells.shape)


def packed(probes: Any) -> Tensor:
    """As the bytes of a Parquet file, which keeps the columns' types."""
    if not isinstance(probes, pd.DataFrame):
        cells = probes.tocoo()
        probes = pd.DataFrame({"value": cells.data, "row": cells.row, "column": cells.col})
    try:
        return torch.frombuffer(bytearray(probes.to_parquet()), dtype=torch.uint8)
    except ArrowException as error:
        raise InputError(f"a column of X mixes types, and can't be saved: {brief(error)}") from None


def unpacked(content: Tensor, form: Form, width: int) -> Any:
    frame = pd.read_parquet(BytesIO(content.numpy().tobytes()))
    if form != "sparse":
        return frame
    return sparse.csr_array((frame["value"], (frame["row"], frame["column"])), (_PROBES, width))
