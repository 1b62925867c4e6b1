"""What `verify` returns: a row for each site, a verdict, and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from selfhealing.harness.runs.pages.page import table_html, table_text, write_page
from selfhealing.harness.runs.pages.parts import Section, Table
from selfhealing.harness.runs.pages.plots import as_plain_text, elided, panels, picture

ERRORS = {
    "uncontrolled": "without control",
    "measured": "measured",
    "predicted": "predicted",
    "predicted_with_layers": "predicted with these layers",
}
ASSUMPTIONS = {
    "linearity": "the layers are linear",
    "orthogonality": "the layers keep lengths and angles",
    "invariance": "the layers map each embedding onto the next",
    "clean_states": "clean states lie on the embedding",
    "chain": "each site depends only on the one before",
    "control_law": "the control is a fixed pull towards the embedding",
}
_HOLDS = 1e-3
"""An assumption holds if it is broken by less than this share of the perturbation."""
_AGREES = 10 * _HOLDS
"""For each site so far, what assumptions that nearly hold may add to the error, in that unit."""


@dataclass(frozen=True, eq=False, repr=False)
class Verification:
    """The theory on one model and one perturbation.

    The errors in `sites` are root mean square distances from the clean state, after the control:

    - `uncontrolled`, `measured`: Without the controller, and with it.
    - `predicted`: The theorems' √(A²‖z⊥‖² + ‖z∥‖²). z⊥ and z∥ are the parts of the first site's
      error off and on the embedding, and A is the product of 1 − `gain` over the sites so far.
    - `predicted_with_layers`: The same with z⊥ and z∥ as the real layers carry them, which needs no
      orthogonality.

    `off_embedding` is the share of the uncontrolled squared error that lies off the embedding,
    which is all that such a control can remove. `linearity`, `orthogonality`, `invariance`,
    `clean_states`, `chain` and `control_law` say how far each assumption is broken, as a share of
    the perturbation, or of the control. One holds below 0.001.

    `status` is `confirmed` or `refuted` only where every assumption holds, at that site and all
    before it. Otherwise it is `not applicable`, however near or far the prediction is.
    """

    sites: pd.DataFrame
    samples: int
    stand_in: bool
    """Whether the controller has no embedding, so that a subspace was fitted in its place."""

    @classmethod
    def of(
        cls, means: pd.DataFrame, gains: Sequence[float] | None, samples: int, stand_in: bool
    ) -> "Verification":
        """From the mean inner products at each site. Without stated `gains`, they are measured."""
        first, size = means.iloc[0], means["uncontrolled"]
        measured_gain = (means["pull"] / means["strayed"]).replace([np.inf, -np.inf], 0).fillna(0)
        gain = measured_gain if gains is None else pd.Series(gains, means.index)
        left = (1 - gain).cumprod()

        def error(parts: "pd.DataFrame | pd.Series[float]") -> "pd.Series[float]":
            return left**2 * parts["across"] + 2 * left * parts["mixed"] + parts["along"]

        def share(squares: "pd.Series[float]", whole: "pd.Series[float]") -> "pd.Series[float]":
            return (squares.clip(lower=0) / whole).fillna(0) ** 0.5

        unexplained = means["control"] - 2 * gain * means["pull"] + gain**2 * means["strayed"]
        squares = size, means["measured"], error(first), error(means)
        table = pd.DataFrame(dict(zip(ERRORS, squares, strict=True))).clip(lower=0) ** 0.5
        table = table.assign(
            gain=gain,
            off_embedding=(means["off"] / size).fillna(0),
            linearity=share(means["bend"], size),
            orthogonality=means["stretch"] / first["uncontrolled"],
            invariance=share(means["leak"], size),
            clean_states=share(means["clean_off"], size),
            chain=share(means["bypass"], size),
            control_law=share(unexplained, means["control"].clip(lower=_AGREES * size)),
        )
        applies = (table[list(ASSUMPTIONS)] < _HOLDS).all(axis=1).cummin()
        room = _AGREES * np.arange(1, len(table) + 1) * first["uncontrolled"] ** 0.5
        agrees = (table["measured"] - table["predicted"]).abs() <= room
        table["status"] = np.select([~applies, agrees], ["not applicable", "confirmed"], "refuted")
        return cls(table.rename_axis("site"), samples, stand_in)

    @property
    def verdict(self) -> str:
        """What the comparison shows, in a few sentences."""
        table, last = self.sites, self.sites.iloc[-1]
        by_status = dict(list(table.groupby("status")))
        lines = []
        if "refuted" in by_status:
            site = by_status["refuted"].index[0]
            lines.append(f"The prediction is refuted at {site!r}, where its assumptions hold.")
        if "confirmed" in by_status:
            count = len(by_status["confirmed"])
            lines.append(f"The prediction is confirmed at {count} of {len(table)} sites.")
        if "not applicable" in by_status:
            site, row = next(by_status["not applicable"].iterrows())
            broken = [text for name, text in ASSUMPTIONS.items() if not row[name] < _HOLDS]
            lines.append(
                f"From {site!r} on the theorems don't apply, so they are neither confirmed nor "
                f"refuted: they assume that {', and that '.join(broken)}."
            )
        lines.append(
            f"At {last.name!r} the error is {last['measured']:.3g} with control and "
            f"{last['uncontrolled']:.3g} without. The theorems predict {last['predicted']:.3g}, or "
            f"{last['predicted_with_layers']:.3g} with these layers' stretching."
        )
        return " ".join(lines)

    def plot(self) -> Figure:
        """Draw the errors, and how far the assumptions are broken, by site."""
        figure, (errors, assumptions) = panels(2)
        figure.set_size_inches(11, 5)
        places = np.arange(len(self.sites))
        for (name, label), style in zip(ERRORS.items(), ("s:", "o-", "x--", "+-."), strict=True):
            errors.plot(places, self.sites[name], style, label=label)
        errors.set(yscale="log", ylabel="error (root mean square)")
        for name in ASSUMPTIONS:
            assumptions.plot(places, self.sites[name], "o-", label=name.replace("_", " "))
        assumptions.set_yscale("symlog", linthresh=_HOLDS)
        assumptions.set(ylabel=f"broken by (it holds below {_HOLDS})", ylim=(0, None))
        shown = places[:: 1 + len(places) // 16]
        for axes in (errors, assumptions):
            names = [elided(self.sites.index[place], 24) for place in shown]
            axes.set_xticks(shown, names, rotation=30, ha="right")
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
        return as_plain_text(figure)

    def report(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write one HTML page. An earlier one is kept under a number, unless `overwrite`."""
        drawn = picture(self.plot(), "The error at each site, and the theorems' assumptions there.")
        errors, assumptions = self._tables()
        meanings = ", ".join(f"that {text} ({_label(name)})" for name, text in ASSUMPTIONS.items())
        sections = [
            Section("Predicted and measured error", "", [errors], [drawn]),
            Section("Assumptions", f"The theorems assume {meanings}.", [assumptions]),
        ]
        write_page(Path(path).expanduser(), "The theory on this model", sections, overwrite)

    def _tables(self) -> tuple[Table, Table]:
        def cells(names: Sequence[str]) -> list[list[str]]:
            shown = self.sites[list(names)].map(lambda x: x if isinstance(x, str) else f"{x:.3g}")
            return [[str(site), *row] for site, row in shown.iterrows()]

        notes = [f"Errors are root mean squares over {self.samples:,} samples."]
        if self.stand_in:
            notes.append("This controller has no subspace. One was fitted, and the gains measured.")
        columns = [*ERRORS, "gain", "off_embedding", "status"]
        unit = f"How far each is broken, as a share of the perturbation. It holds below {_HOLDS}."
        return (
            Table(
                ["site", *map(_label, columns)],
                cells(columns),
                notes,
                verdicts=[self.verdict],
                wraps=True,
            ),
            Table(["site", *map(_label, ASSUMPTIONS)], cells(list(ASSUMPTIONS)), [unit]),
        )

    def __repr__(self) -> str:
        return "\n\n".join([self.verdict, *map(table_text, self._tables())])

    def _repr_html_(self) -> str:
        return "".join(map(table_html, self._tables()))


def _label(column: str) -> str:
    return ERRORS.get(column, column.replace("_", " "))
