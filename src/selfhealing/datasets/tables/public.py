"""Adult (Becker and Kohavi, 1996) and COMPAS (Angwin et al., ProPublica, 2016)."""

from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from selfhealing.api.errors import InputError, brief
from selfhealing.datasets.download import fetch
from selfhealing.datasets.tables.source import GroupColumns, Tabular, Text

_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult/"
_ADULT_FILES = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
_ADULT_COLUMNS = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)
_PROPUBLICA = "https://raw.githubusercontent.com/propublica/compas-analysis/master/"
_COMPAS_FILE = "compas-scores-two-years.csv"
_COMPAS_SHA256 = "c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d"
_COMPAS_COLUMNS = (
    "sex,age,age_cat,race,juv_fel_count,juv_misd_count,juv_other_count,priors_count,"
    "c_charge_degree,two_year_recid"
)


class Adult(Tabular):
    """The publishers' 32,561 training and 16,281 test rows, less the sampling weight `fnlwgt`."""

    has_test_part: ClassVar[bool] = True
    label: Text = "income"
    """The column to predict."""
    group: GroupColumns = "sex"
    """The column that says which group each row belongs to, such as `race`."""

    def frame(self) -> pd.DataFrame:
        parts, names = [], _ADULT_COLUMNS.split(",")
        for name, checksum in _ADULT_FILES.items():
            path = fetch(f"adult/{name}", _UCI + name, f"sha256:{checksum}")
            try:
                part = pd.read_csv(path, header=None, skipinitialspace=True, comment="|")
                part = part.set_axis(names, axis=1)
                part["income"] = part["income"].str.rstrip(".")
            except (OSError, ValueError, AttributeError) as error:
                raise InputError(f"{path} is not UCI's Adult file: {brief(error)}") from None
            parts.append(part.drop(columns="fnlwgt"))
        frame = pd.concat(parts, ignore_index=True)
        frame.index += 1
        frame.attrs["training_rows"] = len(parts[0])
        return frame

    def testing(self, frame: pd.DataFrame, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
        if self.test_share != Tabular.model_fields["test_share"].default:
            raise InputError("Adult has a test part of its own: leave out test_share")
        return np.asarray(frame.index > frame.attrs["training_rows"])


class COMPAS(Tabular):
    """The 6,172 rows that pass ProPublica's filter. COMPAS's own scores are not features."""

    label: Text = "two_year_recid"
    """The column to predict."""
    group: GroupColumns = "sex"
    """The column that says which group each row belongs to, such as `race`."""

    def frame(self) -> pd.DataFrame:
        url = _PROPUBLICA + _COMPAS_FILE
        path = fetch(f"compas/{_COMPAS_FILE}", url, f"sha256:{_COMPAS_SHA256}")
        try:
            rows = pd.read_csv(path)
            rows.index += 2
            kept = (
                rows["days_b_screening_arrest"].between(-30, 30)
                & (rows["is_recid"] != -1)
                & (rows["c_charge_degree"] != "O")
                & rows["score_text"].notna()
            )
            return rows.loc[kept, _COMPAS_COLUMNS.split(",")]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not ProPublica's two-year file: {brief(error)}") from None
