"""What `evaluate` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from selfhealing.api.criterion import Criterion
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Finding
from selfhealing.api.tasks import Amounts, Masks
from selfhealing.harness.core.stats import Comparison, Interval, Share, p_text
from selfhealing.harness.evaluation.breakdown import adjusted, as_frame, weak_spots
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.runs.pages.page import table_html
from selfhealing.harness.runs.pages.parts import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHANGE = "change in "
"""The start of the columns of `samples` that hold how a table's columns changed."""
SETS_NOTE = (
    "The figure is the mean plain accuracy over the corruptions and their severities, and the "
    "worst case is the share of samples that are right under them all."
)
UNDER_CORRUPTION = "under corruption"
"""What `robust` is called where no threat has an attacker."""
_STAGES = ("clean", "oblivious", "robust")
EXTRAS = ("certified", "probabilistic", "worst_case")
"""Shares that only some results have."""


def figure_name(measure: str, corrupted: bool) -> str:
    """Return `robust` in words, such as "robust accuracy" or "accuracy under corruption"."""
    return f"{measure} {UNDER_CORRUPTION}" if corrupted else f"robust {measure}"


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Accuracy under one threat, or the `measure` that stands for it in another kind of task."""

    threat: Mapping[str, Any]
    samples: pd.DataFrame
    """A row per sample, in the data's order."""
    worst: Samples
    """`adversarial`, read on demand."""
    diagnostics: list[Finding]
    """What was found about the model and the attacks, in words."""
    passes: Mapping[str, int] = field(default_factory=dict)
    """The `forward` and `backward` passes that were made, counted in samples."""
    baseline: "Result | None" = None
    """The result of the model that it is compared with: by default, a healed one's undefended."""
    criterion: Criterion = field(default_factory=Criterion)
    corrupted: bool = False
    """Whether the threat has no attacker, so that `robust` says nothing about one."""
    checked: str = ""
    """A sentence on how well the samples that survived were checked."""
    present: Callable[[Any], Any] = lambda inputs: inputs
    ordinary: Share | None = None
    """For a fixed set of adversarial inputs: the accuracy on the ordinary test set."""
    sets: Sequence[Mapping[str, Any]] = ()
    """For corrupted sets: the accuracy on each, with its `corruption` and `severity`."""
    named_baseline: bool = False
    """Whether the caller chose the baseline, so that the difference need be no defence."""

    @property
    def measure(self) -> str:
        return self.criterion.measure

    @cached_property
    def adversarial(self) -> Any:
        """The worst input found for each sample, in the form of the data."""
        return self.present(self.worst.take()[0])

    @cached_property
    def _counted(self) -> pd.DataFrame:
        """A sample that already has the target as its label can't be driven there."""
        table = self.samples
        return table[table["target"] != table["label"]] if "target" in table else table

    def _column(self, name: str) -> Tensor:
        return torch.tensor(self._counted[name].tolist(), dtype=torch.float64)

    def _statistic(self, name: str, aggregate: Any = None) -> Callable[[Tensor], float]:
        # The highest losses needn't give the lowest precision, and robust is the worst case.
        stages = [n for n in _STAGES if n in self.samples] if name == "robust" else [name]
        labels = self._column("label") if "label" in self.samples else torch.empty(0)
        aggregate, kept = aggregate or self.criterion.aggregate, self.criterion.kept
        measures = [aggregate(labels, self._column(kept.format(each))) for each in stages]
        return lambda rows: min(measure(rows) for measure in measures)

    def _share(self, name: str) -> Share:
        if self.criterion.decisive or name not in _STAGES:
            return Share.of(self._column(name))
        return Share.resampled(self._statistic(name), len(self.samples))

    @property
    def clean(self) -> Share:
        """Accuracy on unperturbed inputs."""
        return self.ordinary or self._share("clean")

    @property
    def oblivious(self) -> Share | None:
        """Accuracy on examples that were made against the undefended model, or the baseline."""
        return None if self.baseline is None else self._share("oblivious")

    @property
    def robust(self) -> Share:
        """The share of samples that survived every attack."""
        return self._share("robust")

    @cached_property
    def mean_error(self) -> dict[str, Interval] | None:
        """For a regressor: the mean absolute error, by `"clean"`, `"oblivious"` and `"robust"`."""
        if not isinstance(self.criterion, Amounts):
            return None
        kept, stages = self.criterion.kept, [each for each in _STAGES if each in self.samples]
        return {each: Interval.of_mean(self._column(kept.format(each)), 0) for each in stages}

    @cached_property
    def mean_iou(self) -> dict[str, Share] | None:
        """For a segmenter: the mean intersection over union, by the same three names."""
        if not isinstance(self.criterion, Masks):
            return None
        stages, iou = [each for each in _STAGES if each in self.samples], self.criterion.mean_iou
        return {n: Share.resampled(self._statistic(n, iou), len(self.samples)) for n in stages}

    @property
    def _second(self) -> Mapping[str, Interval]:
        return self.mean_error or self.mean_iou or {}

    @property
    def certified(self) -> Share | None:
        """For trees or a smoothed model: the share that is proven right throughout the threat."""
        return self._share("certified") if "certified" in self.samples else None

    @property
    def probabilistic(self) -> Share | None:
        """With `rho`: the share that are right on all but that fraction of random perturbations."""
        return self._share("probabilistic") if "probabilistic" in self.samples else None

    @property
    def planted(self) -> Share | None:
        """With `planted`: the share of the planted examples that the attacks found."""
        tried = self.samples["planted"].dropna().tolist() if "planted" in self.samples else []
        return Share.of(torch.tensor(tried)) if tried else None

    @property
    def by_corruption(self) -> pd.DataFrame | None:
        """For corrupted sets: accuracy, with a row per corruption and a column per severity."""
        cells = pd.DataFrame(self.sets)
        return (
            cells.pivot(index="corruption", columns="severity", values="value")
            if self.sets
            else None
        )

    @property
    def worst_case(self) -> Share | None:
        """For corrupted sets: the share of samples that are right on every copy."""
        return self._share("worst_case") if "worst_case" in self.samples else None

    @property
    def by_class(self) -> pd.DataFrame | None:
        """The three numbers for each class, with their intervals and any paired test."""
        return as_frame(self._parts["class"], "class") if "class" in self._parts else None

    @property
    def by_group(self) -> pd.DataFrame | None:
        """The same for each of `groups`."""
        return as_frame(self._parts["group"], "group") if "group" in self._parts else None

    @cached_property
    def _parts(self) -> dict[str, list[dict[str, Any]]]:
        table, found = self._counted, {}
        if "adversarial_prediction" in table and type(self.criterion) is Criterion:
            found["class"] = [
                {"class": rows["class"].iloc[0] if "class" in rows else label, "label": label}
                | self._figures_on(rows.index)
                for label, rows in table.groupby("label")
            ]
        if "group" in table:
            groups = table.groupby("group", observed=True)
            found["group"] = [
                {"group": name} | self._figures_on(rows.index) for name, rows in groups
            ]
        return {kind: adjusted(parts) for kind, parts in found.items()}

    def _on(self, rows: "pd.Index[Any]") -> "Result":
        baseline = self.baseline and self.baseline._on(rows)
        return replace(self, samples=self.samples.loc[rows], baseline=baseline, ordinary=None)

    def _figures_on(self, rows: "pd.Index[Any]") -> dict[str, Any]:
        part = self._on(rows)
        # A fixed set of inputs has no unperturbed copy of each.
        paired = self.ordinary is None or (self.sets and "clean" in self.samples)
        found = {
            "clean": part.clean if paired else None,
            "oblivious": part.oblivious,
            "robust": part.robust,
            "baseline": part.baseline and part.baseline.robust,
        }
        test = asdict(comparison) if (comparison := part.comparison) else {}
        return {name: asdict(share) for name, share in found.items() if share} | test

    def plot(self) -> "Figure":
        """Accuracy by corruption for corrupted sets, or else by group, or else by class."""
        from selfhealing.harness.evaluation.breakdown_plot import breakdown_plot
        from selfhealing.harness.evaluation.corruption_plot import corruption_plot

        if not self.sets:
            if not self._parts:
                raise InputError("there is nothing to plot without classes: evaluate with groups")
            kind = list(self._parts)[-1]
            name = UNDER_CORRUPTION if self.corrupted else "robust"
            return breakdown_plot({threat_name(self.threat): self._parts[kind]}, kind, name)
        pair = self.baseline and {"undefended": self.baseline.sets, "defended": self.sets}
        return corruption_plot(pair or {"model": self.sets})

    @property
    def changes(self) -> list[dict[str, Any]]:
        """For a table: how each free column changed in the samples that were broken."""
        names = [name for name in self.samples if str(name).startswith(CHANGE)]
        broken = self.samples[self.samples["broken_by"] != ""] if names else self.samples
        found = []
        for name in map(str, names):
            amounts = pd.api.types.is_numeric_dtype(broken[name])
            moved = broken[name][broken[name] != (0 if amounts else "")]
            row = {"column": name.removeprefix(CHANGE), "changed": len(moved), "of": len(broken)}
            if len(moved) and amounts:
                row |= {key: float(moved.agg(key)) for key in ("min", "median", "max")}
            found.append(row if amounts else row | {"to": moved.value_counts().head(3).to_dict()})
        return found

    @property
    def trusted(self) -> bool:
        """False if a diagnostic suggests that `robust` is too high."""
        return all(finding.trusted for finding in self.diagnostics)

    @property
    def comparison(self) -> Comparison | None:
        """The paired test of `robust`, with the defence against without."""
        if self.baseline is None or not self.criterion.decisive:
            return None
        return Comparison.of(self.baseline._column("robust"), self._column("robust"))

    def curve(self, budgets: Sequence[float]) -> list[Share]:
        """Accuracy at each budget, from the least perturbation found for each sample."""
        if "min_distance" not in self.samples:
            raise InputError("a curve needs minimum-norm results: evaluate with curve=True")
        distances = self._column("min_distance")
        return [Share.of(distances > budget * (1 + 1e-6)) for budget in budgets]

    @property
    def verdict(self) -> str:
        """Whether the defence helped, and the classes and groups in which the model is weakest."""
        parts = self._parts if self.trusted else {}
        spots = (each for kind, own in parts.items() for each in weak_spots(own, kind))
        return " ".join([self._overall, *spots])

    @property
    def _overall(self) -> str:
        robust = self.robust
        figure = figure_name(self.measure, self.corrupted)
        if not self.trusted:
            causes = " ".join(str(each) for each in self.diagnostics if not each.trusted)
            return f"No verdict: {figure} may be well below {robust.value:.1%}. {causes}"
        if self.baseline is None:
            return f"{figure[0].upper()}{figure[1:]} is {robust}."
        sign, evidence = self._change(self.baseline)
        what, other = ("The defence", "undefended model")
        if self.named_baseline:
            what, other = "The change from the baseline", "baseline"
        # A baseline that is too high can only hide a gain, so a gain alone still stands.
        if not self.baseline.trusted and sign <= 0:
            return (
                f"No verdict: {figure} is {robust.value:.1%}, and the "
                f"{other}'s may be well below {self.baseline.robust.value:.1%}."
            )
        word = {1: "helped", 0: "made no significant difference", -1: "hurt"}[sign]
        return f"{what} {word}: {figure} {evidence}."

    def _change(self, baseline: "Result") -> tuple[int, str]:
        """1 for a significant gain, −1 for a significant loss or else 0, and the evidence."""
        test = self.comparison
        if test is None:
            after, before = self._statistic("robust"), baseline._statistic("robust")
            gain = Share.resampled(lambda rows: after(rows) - before(rows), len(self.samples))
            return (gain.low > 0) - (gain.high < 0), f"changed by {gain} (paired bootstrap)"
        sign = 1 if test.gained > test.lost else -1
        p_value = p_text(test.p_value)
        return sign if test.significant else 0, (
            f"went from {baseline.robust.value:.1%} to {self.robust.value:.1%} "
            f"(samples gained: {test.gained}, lost: {test.lost}; exact McNemar {p_value}), and "
            f"clean {self.measure} from {baseline.clean.value:.1%} to {self.clean.value:.1%}"
        )

    def summary(self) -> dict[str, Any]:
        """Everything but the per-sample data, as JSON values."""
        oblivious, test, second = self.oblivious, self.comparison, self.criterion.second_measure
        figures = {name: asdict(each) for name, each in self._second.items()}
        return {
            "threat": dict(self.threat),
            "measure": self.measure,
            "clean": asdict(self.clean),
            "oblivious": oblivious and asdict(oblivious),
            "robust": asdict(self.robust),
            **{name: asdict(share) for name, share in self._extras().items()},
            **({second.lower().replace(" ", "_"): figures} if second else {}),
            "comparison": test and asdict(test),
            "corrupted": self.corrupted,
            "trusted": self.trusted,
            "verdict": self.verdict,
            "checked": self.checked,
            **({"planted": asdict(planted)} if (planted := self.planted) else {}),
            **({"left_out": count} if (count := len(self.samples) - len(self._counted)) else {}),
            **{f"by_{kind}": parts for kind, parts in self._parts.items()},
            **({"sets": list(self.sets)} if self.sets else {}),
            **({"changes": changes} if (changes := self.changes) else {}),
            "diagnostics": [asdict(finding) for finding in self.diagnostics],
            "passes": dict(self.passes),
        }

    def _extras(self) -> dict[str, Share]:
        return {name: self._share(name) for name in EXTRAS if name in self.samples}

    def _table(self) -> Table:
        shares = {"clean": self.clean, "oblivious": self.oblivious, "robust": self.robust}
        if self.corrupted:  # every model meets the same copies, so oblivious would repeat robust
            shares = {"clean": self.clean, UNDER_CORRUPTION: self.robust}
        rows = [[n.replace("_", " "), str(s)] for n, s in (shares | self._extras()).items() if s]
        notes = [str(finding) for finding in self.diagnostics if finding.trusted]
        if left_out := len(self.samples) - len(self._counted):
            notes.append(f"{left_out} samples are left out, since their label equals the target.")
        notes += [SETS_NOTE] if self.sets else []
        header = ["", f"{self.measure} [95% interval]"]
        if second := self.criterion.second_measure:
            figures = {**self._second, UNDER_CORRUPTION: self._second["robust"]}
            header, rows = [*header, second], [[*r, str(figures.get(r[0], ""))] for r in rows]
        return Table(
            header, rows, notes, verdicts=[self.verdict], details=[*filter(None, [self.checked])]
        )

    def __repr__(self) -> str:
        table = self._table()
        second = self.criterion.second_measure
        rows = [["", self.measure, second], *table.rows] if second else table.rows
        width = max(9, *(len(row[0]) for row in rows))
        lines = [f"{name:<{width}} {one:<24} {''.join(rest)}".rstrip() for name, one, *rest in rows]
        return "\n".join([*table.verdicts, *lines, *table.notes])

    def _repr_html_(self) -> str:
        return table_html(self._table())
