"""The one loop over shards, from checked data and settings to a result."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from selfhealing._internal.models.prepared import preparation_of
from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.threats import (
    WithTarget,
    from_test,
    members,
    threat_settings,
    without_target,
)
from selfhealing.api.data import PictureRows, Samples
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Finding, Modality
from selfhealing.api.tasks import criterion_for
from selfhealing.api.threat import Corruption, Precomputed
from selfhealing.harness.core.guard import frozen, restored, shard_seed
from selfhealing.harness.core.storage import Finished, Record, Store
from selfhealing.harness.evaluation.chance import AT_CHANCE, near_chance, undecided
from selfhealing.harness.evaluation.corrupted import mean_over_sets, sets_for
from selfhealing.harness.evaluation.order import shuffled_by_content
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.shards import WORST, Shard
from selfhealing.harness.evaluation.stability import RANDOM
from selfhealing.harness.evaluation.worst import Scattered, worst_case
from selfhealing.harness.inputs.batches import check_labels
from selfhealing.harness.inputs.labels import columns_by_name
from selfhealing.harness.inputs.task_labels import check_task
from selfhealing.harness.inputs.threats import threat_name

_FIRST_COLUMNS = ("target", "prediction", "clean", "oblivious", "robust", "adversarial_prediction")
_NAMED_COLUMNS = {
    "label": "class",
    "prediction": "predicted_class",
    "adversarial_prediction": "adversarial_class",
}


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate, with a defence or without."""

    name: str
    model: nn.Module
    store: Store = field(default_factory=Store)
    """Scoped to this model. Shards found in it aren't run again."""
    modality: Modality | None = None
    """Its own, where that differs from the assessment's, as by another tokenizer."""


class AllStarted(NamedTuple):
    results: Callable[[], list[Result]]
    """Waits for the work, and gives a result for each candidate."""


class UndefendedStarted(NamedTuple):
    start_defences: Callable[[], AllStarted]
    """Waits for the undefended model, whose examples the defences meet."""


@dataclass(frozen=True)
class Assessment:
    """Some test samples under one threat, on which an undefended model and its defences compete."""

    modality: Modality
    samples: Samples
    threat: Any
    seed: int
    classes: Sequence[str] = ()
    """The name of each class, for the table of samples and a target that is given by name."""
    ordinary: Samples | None = None
    """The test samples, where `samples` are a fixed adversarial set that the threat brought."""

    def check(self, model: nn.Module) -> None:
        """Refuse, before any work, what doesn't go together."""
        with frozen(model, self.seed), restored(model):
            for member in members(self.threat):
                if not isinstance(without_target(member), Precomputed):
                    self.modality.check(model, self.samples, without_target(member))
            if self.ordinary is not None:
                self.modality.check(model, self.ordinary, None)
        scores = self._some_scores(model)
        labels, classes = self.samples.labels[self.samples.ids], scores.shape[1]
        if (named := preparation_of(model).labels) and len(named) != classes:
            raise InputError(f"the model has {classes} outputs, but {len(named)} labels")
        check_task(labels, scores)
        for member in members(self.threat):
            if isinstance(without_target(member), Precomputed):
                sets_for(model, self.threat, self.samples, self.seed, self.classes, classes)
            if (targets := self._targets(member)) is not None:
                check_labels(targets, classes, "targets")

    def _some_scores(self, model: nn.Module) -> Tensor:
        with frozen(model, self.seed), restored(model):
            few = self.modality.prepare(model, self.samples.take(slice(8))[0])[0]
            return self.modality.scorer(model, few)(few[:2])

    def run(self, candidates: Sequence[Candidate]) -> list[Result]:
        """A result for each candidate. The first is the undefended model."""
        return self.submit(candidates).start_defences().results()

    def submit(self, candidates: Sequence[Candidate]) -> UndefendedStarted:
        """`run` in steps, so that workers can have several assessments under way."""
        if isinstance(self.threat, Precomputed):
            started = self._submit_sets(candidates)
            return UndefendedStarted(lambda: started)
        if self.ordinary is not None:
            started = self._submit_fixed(candidates, self.ordinary)
            return UndefendedStarted(lambda: started)
        plain, *defences = candidates
        pending = [self.submit_evaluation(plain, threat) for threat in members(self.threat)]

        def start_defences() -> AllStarted:
            started = []
            for threat, undefended in zip(members(self.threat), pending, strict=True):
                baseline = undefended()
                defended = [self.submit_evaluation(each, threat, baseline) for each in defences]
                started.append((threat, baseline, defended))

            def results() -> list[Result]:
                by_member = [
                    [baseline, *(self._paired(plain, threat, each()) for each in defended)]
                    for threat, baseline, defended in started
                ]
                settings = threat_settings(self.threat)
                return [worst_case(each, settings) for each in zip(*by_member, strict=True)]

            return AllStarted(results)

        return UndefendedStarted(start_defences)

    def submit_evaluation(
        self, candidate: Candidate, threat: Any, other: Result | None = None, search: bool = True
    ) -> Callable[[], Result]:
        """Start on one model and one threat. It also meets the worst inputs of `other`."""
        size, targets, jobs = self.modality.shard_size(self.samples), self._targets(threat), []
        # Fixed copies are only scored, and to hash them would be to make them twice.
        in_order = isinstance(threat, Precomputed)
        shards = torch.arange(len(self.samples)).split(size) if in_order else self._shuffled
        for number, rows in enumerate(shards):
            shard = Shard(
                candidate.modality or self.modality,
                self.samples.part(rows),
                without_target(threat),
                None if targets is None else targets[rows],
                other.worst.part(rows) if other else None,
                search,
                shard_seed(self.seed, number * size),
            )
            jobs.append((partial(Shard.attack, shard, candidate.model), [vars(shard)]))
        label = f"Attacking {candidate.name}: {threat_name(threat_settings(threat))}"
        records = candidate.store.start_all(jobs, label)
        corrupted = isinstance(without_target(threat), Corruption | Precomputed)
        return lambda: replace(
            self._assembled(records(), threat, shards), baseline=other, corrupted=corrupted
        )

    @cached_property
    def _shuffled(self) -> list[Tensor]:
        return shuffled_by_content(self.samples, self.modality.shard_size(self.samples), self.seed)

    def _submit_fixed(self, candidates: Sequence[Candidate], test: Samples) -> AllStarted:
        """Plain accuracy on the fixed set, and on the `test` samples as `clean`."""
        pending = [
            replace(self, samples=samples, ordinary=None).submit(candidates)
            for samples in (self.samples, test)
        ]

        def results() -> list[Result]:
            fixed, ordinary = (each.start_defences().results() for each in pending)
            return list(map(_beside_ordinary, fixed, ordinary))

        return AllStarted(results)

    def _submit_sets(self, candidates: Sequence[Candidate]) -> AllStarted:
        """Plain accuracy on the test samples, and on as many of each corrupted copy."""
        model, count = candidates[0].model, len(self.samples)
        outputs = self._some_scores(model).shape[1]
        sets = sets_for(model, self.threat, self.samples, self.seed, self.classes, outputs)
        copies = [each.samples.split(count, self.seed)[0] for each in sets]
        assessments = [replace(self, samples=samples) for samples in (self.samples, *copies)]
        pending = [
            [
                assessment.submit_evaluation(candidate, self.threat, search=False)
                for assessment in assessments
            ]
            for candidate in candidates
        ]

        def results() -> list[Result]:
            label = f"Scoring {threat_name(threat_settings(self.threat))}"
            own = copies[0].ids - sets[0].samples.ids[0]
            ids = self.samples.ids if from_test(self.threat) else own
            plain, *healed = (
                mean_over_sets(
                    sets, ids, from_test(self.threat), *(finish() for finish in track(each, label))
                )
                for each in pending
            )
            return [plain, *(replace(each, baseline=plain) for each in healed)]

        return AllStarted(results)

    def _paired(self, plain: Candidate, threat: Any, defended: Result) -> Result:
        """`defended`, beside an undefended model that has met its worst inputs too."""
        if not (self.modality.transfer_first and defended.baseline):
            return defended
        exposed = self.submit_evaluation(plain, threat, defended, search=False)()
        exposed = replace(exposed, samples=exposed.samples.drop(columns="oblivious"), baseline=None)
        return replace(defended, baseline=worst_case([defended.baseline, exposed], defended.threat))

    def _targets(self, threat: Any) -> Tensor | None:
        if not isinstance(threat, WithTarget):
            return None
        labels, target = self.samples.labels[self.samples.ids], threat.target
        if labels.ndim > 1:
            raise InputError("a target needs one class per sample: not several labels, nor amounts")
        if isinstance(target, str):
            if not self.classes:
                raise InputError(f"the target {target!r} names no one class: give its number")
            (target,) = columns_by_name([target], self.classes, False)
        if isinstance(target, tuple) and len(target) != len(labels):
            raise InputError(f"there are {len(labels)} samples but {len(target)} targets")
        targets = torch.tensor(target).expand(len(labels)).clone()
        equal = targets == labels
        if equal.all() or (isinstance(target, tuple) and equal.any()):
            row = int(equal.int().argmax())
            raise InputError(f"the target of sample {row} equals its label, {int(labels[row])}")
        return targets

    def _assembled(
        self, finished: Iterable[Finished], threat: Any, shards: Sequence[Tensor]
    ) -> Result:
        parts, readers, sources, counts = [], [], [], Counter[str]()
        findings: dict[str, Finding] = {}
        for record, again in finished:
            parts.append({name: each for name, each in record.tensors.items() if name != WORST})
            readers.append(partial(self._worst_inputs, again))
            sources += record.notes["sources"]
            counts.update(record.notes["counts"])
            for each in record.notes["findings"]:
                if each["code"] not in findings or findings[each["code"]].trusted > each["trusted"]:
                    findings[each["code"]] = Finding(**each)
        labels, places = self.samples.labels[self.samples.ids], torch.cat(list(shards)).argsort()
        owners = torch.cat([torch.full_like(rows, n) for n, rows in enumerate(shards)])
        within = torch.cat([torch.arange(len(rows)) for rows in shards])
        worst = Samples.of(Scattered(readers, owners[places], within[places], places), labels)
        worst = worst if WORST in {*record.tensors, *record.notes} else self.samples
        # A certificate stands only if the solver's model held in every shard.
        names = [name for name in parts[0] if all(name in part for part in parts)]
        names.sort(key=lambda name: (*_FIRST_COLUMNS, name).index(name))
        criterion = criterion_for(labels)
        columns = {} if (shown := criterion.shown(labels)) is None else {"label": shown}
        columns |= {name: torch.cat([part[name] for part in parts])[places] for name in names}
        table = pd.DataFrame(
            {n: t.numpy() if t.ndim == 1 else t.tolist() for n, t in columns.items()}
        )
        if criterion.decisive:
            if RANDOM.code not in findings:
                table = table.astype(
                    {n: bool for n in ("clean", "oblivious", "robust") if n in table}
                )
            by_sample = pd.Series([sources[place] for place in places.tolist()])
            table["broken_by"] = by_sample.where(table["robust"] < table["clean"], "")
        doubts = [*(near_chance(table) if labels.ndim == 1 else ()), *undecided(table)]
        own = self.modality.columns(without_target(threat), self.samples, worst)
        table = table.assign(**self._names(table), **own)
        checked, concluded = self.modality.conclude(without_target(threat), counts, len(labels))
        return Result(
            threat_settings(threat),
            table,
            worst,
            [*findings.values(), *doubts, *concluded],
            {key: counts[key] for key in ("forward", "backward")},
            criterion=criterion,
            checked=checked,
            present=self.modality.present,
        )

    def _names(self, table: pd.DataFrame) -> dict[str, list[str]]:
        """Each sample's class and answers by name, and its file."""
        found, source = {}, self.samples.source
        if "prediction" in table and any(name != str(n) for n, name in enumerate(self.classes)):
            known = dict(enumerate(self.classes))
            for column, name in _NAMED_COLUMNS.items():
                found[name] = [known.get(number, str(number)) for number in table[column]]
        if isinstance(source, PictureRows):
            found["path"] = [str(source.paths[row]) for row in self.samples.ids.tolist()]
        return found

    def _worst_inputs(self, shard: Callable[[], Record], rows: Tensor) -> Any:
        record = shard()
        if WORST in record.tensors:
            return record.tensors[WORST][rows]
        return self.modality.restore([record.notes[WORST][row] for row in rows.tolist()])


def _beside_ordinary(fixed: Result, ordinary: Result) -> Result:
    """The result on a fixed set, whose clean accuracy and its baseline's are the test set's."""
    baseline = fixed.baseline
    if baseline and ordinary.baseline:
        baseline = replace(baseline, ordinary=ordinary.baseline.clean)
    # A fixed set is made to put the model near chance, so only the test set can raise that doubt.
    findings = [each for each in fixed.diagnostics if each.code != AT_CHANCE]
    findings += [each for each in ordinary.diagnostics if each.code == AT_CHANCE]
    return replace(fixed, ordinary=ordinary.clean, baseline=baseline, diagnostics=findings)
