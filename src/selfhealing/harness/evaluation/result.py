"""What `evaluate` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from selfhealing.api.criterion import Criterion
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Finding
from selfhealing.api.tasks import Classes
from selfhealing.harness.core.stats import Comparison, Interval, Share
from selfhealing.harness.evaluation.breakdown import as_frame, column_changes, parts_of, weak_spots
from selfhealing.harness.evaluation.display import as_columns, as_text, figure_rows
from selfhealing.harness.evaluation.faults import Row, fault_frame, fault_table
from selfhealing.harness.evaluation.figures import (
    UNDER_CORRUPTION,
    Figures,
    figure_name,
    judged_stage,
)
from selfhealing.harness.evaluation.verdict import overall_verdict
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.runs.pages.page import table_html
from selfhealing.harness.runs.pages.parts import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETS_NOTE = (
    "The figure is the mean plain accuracy over the corruptions and their severities, and the "
    "worst case is the share of samples that are right under them all."
)
_ROUNDING = 1e-6
"""A distance that is over a budget by no more than this share counts as within it."""


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Accuracy under one threat or none, or the `measure` that stands for it in another task."""

    threat: Mapping[str, Any]
    """Empty if nothing was attacked. `robust`, `oblivious` and `adversarial` are then None."""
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
    criterion: Criterion = field(default_factory=Classes)
    corrupted: bool = False
    """Whether the threat has no attacker, so that `robust` says nothing about one."""
    checked: str = ""
    """A sentence on how well the samples that survived were checked."""
    present: Callable[[Any], Any] = lambda inputs: inputs
    ordinary: Interval | None = None
    """For a fixed set of adversarial inputs: the accuracy on the ordinary test set."""
    sets: Sequence[Mapping[str, Any]] = ()
    """For corrupted sets: the accuracy on each, with its `corruption` and `severity`."""
    named_baseline: bool = False
    """Whether the caller chose the baseline, so that the difference need be no defence."""
    faults: Sequence[Row] = ()
    """For each fault in the weights: its settings, its figures, and those of each draw."""

    @property
    def measure(self) -> str:
        return self.criterion.measure

    @property
    def are_shares(self) -> bool:
        """Whether its figures run from 0 to 1, with higher ones better. Else they are errors."""
        return not self._figures.is_error

    @cached_property
    def adversarial(self) -> Any:
        """The worst input found for each sample, in the form of the data."""
        return self.present(self.worst.take()[0]) if self.threat else None

    @cached_property
    def _figures(self) -> Figures:
        baseline = self.baseline._figures if self.baseline else None
        stage = judged_stage(self.threat)
        return Figures(self.samples, self.criterion, self.ordinary, baseline, stage)

    @property
    def clean(self) -> Interval:
        """Accuracy on unperturbed inputs. For amounts without a tolerance, their mean error."""
        return self._figures.clean

    @property
    def oblivious(self) -> Share | None:
        """Accuracy on examples that were made against the undefended model, or the baseline."""
        return self._figures.oblivious

    @property
    def robust(self) -> Share | None:
        """The share of samples that survived every attack."""
        return self._figures.robust

    @property
    def mean_error(self) -> dict[str, Interval] | None:
        """For a regressor: the mean absolute error, by `"clean"`, `"oblivious"` and `"robust"`."""
        return self._figures.mean_error

    @property
    def mean_iou(self) -> dict[str, Share] | None:
        """For a segmenter: the mean intersection over union, by the same three names."""
        return self._figures.mean_iou

    @property
    def certified(self) -> Share | None:
        """For trees or a smoothed model: the share that is proven right throughout the threat."""
        return self._figures.optional_share("certified")

    @property
    def probabilistic(self) -> Share | None:
        """With `rho`: the share that are right on all but that fraction of random perturbations."""
        return self._figures.optional_share("probabilistic")

    @property
    def planted(self) -> Share | None:
        """With `planted`: the share of the planted examples that the attacks found."""
        tried = self.samples["planted"].dropna().tolist() if "planted" in self.samples else []
        return Share.of(torch.tensor(tried)) if tried else None

    @property
    def by_corruption(self) -> pd.DataFrame | None:
        """For corrupted sets: accuracy, with a row per corruption and a column per severity."""
        if not self.sets:
            return None
        return pd.DataFrame(self.sets).pivot(index="corruption", columns="severity", values="value")

    @property
    def by_fault(self) -> pd.DataFrame | None:
        """With `faults`: the `faulty` and any `healed` figure, for each fault and strength."""
        return fault_frame(self.faults) if self.faults else None

    @property
    def worst_case(self) -> Share | None:
        """For corrupted sets: the share of samples that are right on every copy."""
        return self._figures.optional_share("worst_case")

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
        # A fixed set of inputs has no unperturbed copy of each, unless the test set gave it.
        made_from_test = bool(self.sets) and "clean" in self.samples
        return parts_of(self._figures, with_clean=self.ordinary is None or made_from_test)

    def plot(self) -> "Figure":
        """Plot accuracy by fault, or by corruption, or else by group, or else by class."""
        from selfhealing.harness.evaluation.fault_plots import strength_plot
        from selfhealing.harness.evaluation.plots import breakdown_plot, corruption_plot

        if self.faults:
            return strength_plot(self.faults, self.clean.value, self.measure)
        if self.sets and self.baseline:
            return corruption_plot({"undefended": self.baseline.sets, "defended": self.sets})
        if self.sets:
            return corruption_plot({"model": self.sets})
        if not self._parts:
            raise InputError("there is nothing to plot without classes: evaluate with groups")
        kind = "group" if "group" in self._parts else "class"
        name = UNDER_CORRUPTION if self.corrupted else "robust" if self.threat else self.measure
        plots = {threat_name(self.threat): self._parts[kind]}
        return breakdown_plot(plots, kind, name, self._figures.is_error)

    @property
    def changes(self) -> list[dict[str, Any]]:
        """For a table: how each free column changed in the samples that were broken."""
        return column_changes(self.samples)

    @property
    def trusted(self) -> bool:
        """False if a diagnostic suggests that `robust` is too high."""
        return all(finding.trusted for finding in self.diagnostics)

    @property
    def comparison(self) -> Comparison | None:
        """The paired test against the baseline: of `robust` or, without a threat, of `clean`."""
        return self._figures.comparison

    @property
    def change(self) -> Interval | None:
        """Where samples aren't simply right or wrong: that figure less the baseline's."""
        return self._figures.change

    def curve(self, budgets: Sequence[float]) -> list[Share]:
        """Return the accuracy at each budget, from the least perturbation found for each sample."""
        if "min_distance" not in self.samples:
            raise InputError("a curve needs minimum-norm results: evaluate with curve=True")
        distances = self._figures.column("min_distance")
        return [Share.of(distances > budget * (1 + _ROUNDING)) for budget in budgets]

    @property
    def verdict(self) -> str:
        """Whether the defence helped, and the classes and groups in which the model is weakest."""
        overall = overall_verdict(
            self._figures,
            figure_name(self.measure, self.corrupted, self._figures.stage),
            self.diagnostics,
            baseline_trusted=self.baseline is None or self.baseline.trusted,
            named_baseline=self.named_baseline,
        )
        sentences = [overall]
        if self.trusted:
            for kind, parts in self._parts.items():
                sentences += weak_spots(parts, kind, self._figures.is_error)
        return " ".join(sentences)

    def summary(self) -> dict[str, Any]:
        """Return everything but the per-sample data, as JSON values."""
        figures, oblivious, test = self._figures, self.oblivious, self.comparison
        summary: dict[str, Any] = {
            "threat": dict(self.threat),
            "measure": self.measure,
            "clean": asdict(self.clean),
        }
        if robust := self.robust:
            summary |= {"oblivious": oblivious and asdict(oblivious), "robust": asdict(robust)}
        elif self.baseline:
            summary["baseline"] = asdict(self.baseline.clean)
        if figures.is_error:
            summary["error"] = summary["clean"]
        summary |= {name: asdict(share) for name, share in figures.extras.items()}
        if second_name := self.criterion.second_measure:
            by_stage = {stage: asdict(value) for stage, value in figures.second_measure.items()}
            summary[second_name.lower().replace(" ", "_")] = by_stage
        summary |= {
            "comparison": test and asdict(test),
            "corrupted": self.corrupted,
            "trusted": self.trusted,
            "verdict": self.verdict,
            "checked": self.checked,
        }
        planted, change = self.planted, self.change
        optional = {
            "change": change and asdict(change),
            "planted": planted and asdict(planted),
            "left_out": figures.left_out,
            **{f"by_{kind}": parts for kind, parts in self._parts.items()},
            "sets": list(self.sets),
            "faults": list(self.faults),
            "changes": self.changes,
        }
        summary |= {key: value for key, value in optional.items() if value}
        summary["diagnostics"] = [asdict(finding) for finding in self.diagnostics]
        summary["passes"] = dict(self.passes)
        return summary

    def _table(self) -> Table:
        header, rows = figure_rows(self._figures, self.corrupted)
        notes = [str(finding) for finding in self.diagnostics if finding.trusted]
        if left_out := self._figures.left_out:
            notes.append(f"{left_out} samples are left out, since their label equals the target.")
        if self.sets:
            notes.append(SETS_NOTE)
        details = [self.checked] if self.checked else []
        return Table(header, rows, notes, verdicts=[self.verdict], details=details)

    def __repr__(self) -> str:
        text = as_text(self._table(), self.measure, self.criterion.second_measure)
        return f"{text}\n\n{as_columns(fault_table(self.faults))}" if self.faults else text

    def _repr_html_(self) -> str:
        tables = [self._table(), *([fault_table(self.faults)] if self.faults else [])]
        return "".join(map(table_html, tables))
