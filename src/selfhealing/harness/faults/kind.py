"""The `faults` kind of experiment: its work, its table and its page."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from statistics import fmean
from typing import Any

from selfhealing.api.fault import Fault
from selfhealing.harness.core.storage import Record
from selfhealing.harness.evaluation.assessment import Assessment, Candidate
from selfhealing.harness.evaluation.fault_plots import layer_plot, strength_plot
from selfhealing.harness.evaluation.faults import (
    STAGES,
    Row,
    fault_rows,
    fault_table,
    fault_title,
    one_draw,
    shown,
)
from selfhealing.harness.faults.experiment import Faults
from selfhealing.harness.healing.faults import with_fault
from selfhealing.harness.healing.heal import fit_controller, settings_of
from selfhealing.harness.robustness.heading import heading
from selfhealing.harness.robustness.subject import Subject
from selfhealing.harness.runs.folder import Run, StoredRun
from selfhealing.harness.runs.kinds import Kind, RowSummary
from selfhealing.harness.runs.pages.parts import Section, Table
from selfhealing.harness.runs.pages.plots import picture

_MOST_PANELS = 6


def _study(experiment: Faults, run: Run) -> dict[str, Any]:
    subject, seed = Subject(experiment, run.device, {}), experiment.seed
    model, healer = subject.model, subject.healer
    assessment = Assessment(subject.modality, subject.test, None, seed, subject.classes)
    assessment.check(model)
    for fault in experiment.faults:  # which refuses unknown layers before any work
        fault.layers(model)
    settings = settings_of(healer, {"reference": model, "budget": experiment.budget})
    store = run.store.within(model, subject.identity, subject.test, subject.fitting, settings)
    if subject.loaded.train:
        subject.weights().write(run.output("model.safetensors"))

    def draw(fault: Fault, draw_seed: int) -> Record:
        faulty = with_fault(model, fault, draw_seed)
        healed = fit_controller(healer, faulty, subject.fitting, settings, seed, reference=model)
        before, after = assessment.run([Candidate("faulty", faulty), Candidate("healed", healed)])
        return Record(notes=one_draw(before.clean, after.clean, healed.summary()))

    def stored_draw(fault: Fault, draw_seed: int) -> Mapping[str, Any]:
        return store.fetch(partial(draw, fault, draw_seed), fault, draw_seed, seed).notes

    (healthy,) = assessment.run([Candidate("healthy", model, store)])
    about = heading(experiment, subject)
    rows = fault_rows(experiment.faults, experiment.draws, seed, healthy.are_shares, stored_draw)
    return {
        "about": {key: about[key] for key in ("Model", "Data")},
        "measure": healthy.measure,
        "healthy": asdict(healthy.clean),
        "rows": list(rows),
    }


def _table(run: StoredRun) -> Table:
    rows = run.results["rows"]
    table, healthy = fault_table(rows), shown(run.results["healthy"], rows[0]["are_shares"])
    cells = [[*own, _size(row)] for own, row in zip(table.rows, rows, strict=True)]
    return replace(
        table,
        columns=[*table.columns, "control's size"],
        rows=cells,
        heading=[f"{key}: {text}" for key, text in run.results["about"].items()],
        verdicts=[f"The healthy model's {run.results['measure']} is {healthy}."],
    )


def _size(row: Row) -> str:
    ours, model = (fmean(draw[key] for draw in row["draws"]) for key in ("bytes", "model_bytes"))
    return f"{ours / 1000:,.1f} kB, {ours / model:.1%} of the model"


def _sections(runs: Sequence[StoredRun]) -> list[Section]:
    sections = []
    for run in runs:
        results, suffix = run.results, f" in {run.name}" if len(runs) > 1 else ""
        rows, healthy, measure = results["rows"], results["healthy"]["value"], results["measure"]
        curves = strength_plot(rows, healthy, measure)
        caption = "Lines join the means over the draws, and faint dots are single draws."
        title = f"{measure.capitalize()} against the fault's strength{suffix}"
        sections.append(Section(title, pictures=[picture(curves, caption)]))
        by_harm = sorted(rows, key=lambda row: abs(row["faulty"]["value"] - healthy))
        worst = list({row["fault"]: row for row in by_harm}.values())[:_MOST_PANELS]
        caption = (
            "Each fault at its most harmful strength. The error is the distance from the healthy "
            "model's state, over that state's norm. It rises at the layers that do the damage."
        )
        errors = picture(layer_plot(worst), caption)
        sections.append(Section(f"Error by layer{suffix}", pictures=[errors]))
    return sections


def _describe(row: Row) -> RowSummary:
    figures = {stage: row[stage] for stage in STAGES}
    sign = 1 if row["are_shares"] else -1
    return RowSummary(fault_title(row), figures, compared={"healed": sign})


def _extent(run: StoredRun) -> dict[str, int]:
    draws = max(len(row["draws"]) for row in run.results["rows"])
    return {"test samples": run.results["healthy"]["n"], "draws": draws}


KIND = Kind(lambda _: Faults, _study, _table, _sections, _describe, extent=_extent)
