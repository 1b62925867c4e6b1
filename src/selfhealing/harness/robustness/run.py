"""Running a robustness experiment: train, heal, attack, and write the results."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.registry.threats import Union, from_test, members
from selfhealing.api.modality import bounds_of
from selfhealing.harness.core.storage import Record, Store
from selfhealing.harness.evaluation.assessment import AllStarted, Assessment, Candidate
from selfhealing.harness.evaluation.by_row import ByRow
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.worst import worst_case
from selfhealing.harness.healing.files import from_record, load, to_record
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.inputs.threats import aimed
from selfhealing.harness.robustness.adversarial import save_adversarial
from selfhealing.harness.robustness.baselines import Baseline
from selfhealing.harness.robustness.examples import examples
from selfhealing.harness.robustness.experiment import UNDEFENDED, Defence, Robustness
from selfhealing.harness.robustness.heading import heading
from selfhealing.harness.robustness.outputs import ADVERSARIAL, Outputs, Setting, fingerprints
from selfhealing.harness.robustness.recoveries import recoveries
from selfhealing.harness.robustness.saved import Saved
from selfhealing.harness.robustness.subject import Subject
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.training.checkpoints import checkpointing


def run_robustness(experiment: Robustness, run: Run) -> dict[str, Any]:
    """Settings go in groups of one per worker, which keeps all busy and bounds the memory."""
    out, settings, kept = Outputs(), list(Setting.each(experiment)), dict[str, Any]()
    group = run.workers.count if run.workers else 1
    for start in range(0, len(settings), group):
        studies = [
            _Study(setting, Subject(setting.experiment, run.device, kept), run, out)
            for setting in settings[start : start + group]
        ]
        attacks = [[each.start_defences() for each in study.pending] for study in studies]
        for study, results in zip(studies, attacks, strict=True):
            study.report(results)
    return out.write(run)


class _Study:
    """One setting. Making it fits the defences, and starts the attacks on the undefended model."""

    def __init__(self, setting: Setting, subject: Subject, run: Run, out: Outputs) -> None:
        self.setting, self.subject, self.out, self.run = setting, subject, out, run
        experiment = setting.experiment
        out.headings.append(heading(experiment, subject))
        self.marks = fingerprints(subject.test, subject.modality.shard_size(subject.test))
        self.threats = [
            aimed(subject.bound(threat), experiment.target) for threat in experiment.threats
        ]
        modality, classes = subject.modality, subject.classes
        fixed = (modality.fixed_set(subject.model, each, classes) for each in experiment.threats)
        self.fixed = [subject.drawn(each) if each else None for each in fixed]
        if not experiment.threats:
            self.threats, self.fixed = [None], [None]
        self.assessments = [
            Assessment(modality, own[0], threat, experiment.seed, classes, subject.test)
            if own
            else Assessment(modality, subject.test, threat, experiment.seed, classes)
            for threat, own in zip(self.threats, self.fixed, strict=True)
        ]
        by_row = ByRow(subject.test) if subject.test.is_ragged and not experiment.threats else None
        if by_row:
            modality = by_row.suited(modality)
            rows = modality.read(by_row.data, subject.model)
            self.assessments = [Assessment(modality, rows, None, experiment.seed, classes)]
        for assessment in self.assessments:
            assessment.check(by_row.adapter(subject.model) if by_row else subject.model)
        if subject.loaded.train:
            out.keep(setting, "model.safetensors", subject.weights())
        store = run.store.within(subject.model, subject.identity)
        self.candidates, self.overheads = [Candidate(UNDEFENDED, subject.model, store)], [1.0]
        for defence in subject.defences:
            if isinstance(defence, Baseline):
                self._defend(defence, store)
            elif isinstance(defence, Saved):
                self._load(defence, store)
            else:
                self._fit(defence, store)
        entered = [_by_row(each, by_row) for each in self.candidates] if by_row else self.candidates
        self.pending = [assessment.submit(entered) for assessment in self.assessments]

    def report(self, pending: Sequence[AllStarted]) -> None:
        shared = []
        for column, (assessment, own, started) in enumerate(
            zip(self.assessments, self.fixed, pending, strict=True)
        ):
            results = started.results()
            ids = own[1] if own else self.subject.ids
            if results[0].sets and not from_test(assessment.threat):
                ids = torch.tensor(results[0].samples["id"].tolist())
            elif not (own or results[0].sets):
                shared.append((assessment.threat, results))
            self._add(assessment.threat, results, ids, column)
        union = Union(tuple(member for threat, _ in shared for member in members(threat)))
        if len(shared) > 1:
            by_candidate = zip(*(results for _, results in shared), strict=True)
            settings = {"label": "union", **union.settings}
            results = [worst_case(each, settings) for each in by_candidate]
            self._add(union, results, self.subject.ids, None)

    def _add(self, threat: Any, results: list[Result], ids: Tensor, column: int | None) -> None:
        out, subject = self.out, self.subject
        marks = self.marks if ids is subject.ids else None
        if marks and subject.loaded.groups:
            groups = [subject.loaded.groups[row] for row in ids.tolist()]
            results = [replace(each, samples=each.samples.assign(group=groups)) for each in results]
        for place, (candidate, result) in enumerate(zip(self.candidates, results, strict=True)):
            number, overhead = len(out.rows), self.overheads[place]
            row = out.add(self.setting, candidate.name, overhead, result, ids, column, place, marks)
            if "by_class" in row and (absent := subject.absent_classes(result.samples["label"])):
                row["absent_classes"] = absent
            if self.setting.experiment.save_adversarial:
                stem, size = (
                    f"{ADVERSARIAL}/row-{number}",
                    subject.modality.shard_size(result.worst),
                )
                file = save_adversarial(self.run.output(stem), result.worst, ids, size)
                row["adversarial"] = stem + file.suffix
            if column is None or (result.sets and not from_test(threat)):
                continue  # its inputs aren't one attack's on the test set
            if "min_distance" in result.samples:
                row["curve"] = _curve(result)
            if isinstance(candidate.model, Healed):
                row["fit"] = candidate.model.summary()
                if threat is not None and not self.fixed[column]:
                    row |= subject.details(candidate.model, result)
            self._add_pictures(number, candidate.model, result, results[0])

    def _add_pictures(
        self, number: int, model: nn.Module, result: Result, undefended: Result
    ) -> None:
        out, subject = self.out, self.subject
        if pictures := examples(model, subject.test, result):
            out.pictures |= {f"{number}/{name}": each for name, each in pictures.items()}
            bounds = bounds_of(subject.modality)
            plain = bounds if bounds and not any(map(np.ndim, bounds)) else None
            out.captions[str(number)] = {"classes": subject.classes, "bounds": plain}
        if recovered := recoveries(model, undefended):
            assert isinstance(model, Healed)
            out.recovered |= {f"{number}/{name}": part for name, part in recovered.items()}
            names = {"classes": subject.classes, "corrections": model.corrections}
            out.recovered_names[str(number)] = names

    def _fit(self, defence: Defence, store: Store) -> None:
        subject, unnamed = self.subject, defence.model_copy(update={"name": ""})
        scope = store.within(unnamed, subject.fitting, self.setting.experiment.seed)
        with checkpointing(scope.folder, scope.scope):
            record = scope.fetch(lambda: to_record(subject.fit(defence)))
        self.out.keep(self.setting, defence.file, record)
        self._enter(defence.title, from_record(record, subject.model), record, scope)

    def _load(self, controller: Saved, store: Store) -> None:
        healed, record = load(controller.saved, self.subject.model), Record.read(controller.saved)
        self._enter(controller.title, healed, record, store.within(record.tensors, record.notes))

    def _enter(self, name: str, healed: Healed, record: Record, scope: Store) -> None:
        """Time a healed model, and make it a candidate."""
        subject = self.subject
        timed = scope.fetch(lambda: Record(notes={"ratio": subject.overhead(healed)}), "overhead")
        self.candidates.append(Candidate(name, healed, scope.within(record.tensors)))
        self.overheads.append(timed.notes["ratio"])

    def _defend(self, baseline: Baseline, store: Store) -> None:
        """Its module can be anything, so it is known by its content."""
        subject = self.subject
        with baseline.blamed(), checkpointing(store.folder, store.scope):
            module = subject.defend(baseline, store)
            scope = store.within(module)
            # A copy is timed, since a module that adapts would learn from the test samples.
            timed = scope.fetch(
                lambda: Record(notes={"ratio": subject.overhead(deepcopy(module))}), "overhead"
            )
        self.candidates.append(Candidate(baseline.title, module, scope))
        self.overheads.append(timed.notes["ratio"])


def _by_row(candidate: Candidate, by_row: ByRow) -> Candidate:
    """Return `candidate` as it takes row numbers. Its stored work then goes by the real inputs."""
    store = candidate.store.within(fingerprints(by_row.samples, 1))
    return replace(candidate, model=by_row.adapter(candidate.model), store=store)


def _curve(result: Result) -> dict[str, Any]:
    """Where each value has a budget of its own, the curve's are multiples of those."""
    eps = result.threat.get("eps")
    budgets = np.linspace(0, 2 * (eps if isinstance(eps, float) else 1), 41).tolist()
    return {"eps": budgets, "robust": [asdict(share) for share in result.curve(budgets)]}
