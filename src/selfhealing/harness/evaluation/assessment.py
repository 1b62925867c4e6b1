"""The one loop over shards, from checked data and settings to a result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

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
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.labels import check_labels
from selfhealing.api.modality import Modality
from selfhealing.api.tasks import Classes
from selfhealing.api.threat import Precomputed
from selfhealing.harness.core.guard import frozen, restored, shard_seed
from selfhealing.harness.core.storage import Store
from selfhealing.harness.evaluation.assembly import ShardResults, assemble
from selfhealing.harness.evaluation.chance import AT_CHANCE
from selfhealing.harness.evaluation.corrupted import mean_over_sets, sets_for
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.shards import Shard, shuffled_by_content
from selfhealing.harness.evaluation.worst import worst_case
from selfhealing.harness.inputs.labels import columns_by_name
from selfhealing.harness.inputs.threats import threat_name

_PROBED = 8
"""The samples that are read to learn how a model is called, and how many scores it gives."""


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
    """An assessment whose work has all been handed out."""

    results: Callable[[], list[Result]]
    """Waits for the work, and gives a result for each candidate."""


class UndefendedStarted(NamedTuple):
    """An assessment whose work on the undefended model has been handed out."""

    start_defences: Callable[[], AllStarted]
    """Waits for the undefended model, whose examples the defences meet."""


@dataclass(frozen=True)
class Assessment:
    """Some test samples under one threat, on which an undefended model and its defences compete."""

    modality: Modality
    samples: Samples
    threat: Any
    """None if the samples are only scored as they are."""
    seed: int
    classes: Sequence[str] = ()
    """The name of each class, for the table of samples and a target that is given by name."""
    ordinary: Samples | None = None
    """The test samples, where `samples` are a fixed adversarial set that the threat brought."""

    @property
    def has_own_samples(self) -> bool:
        """Whether the threat brought its own samples, in place of the user's or copies of those."""
        if self.ordinary:
            return True
        return isinstance(self.threat, Precomputed) and not from_test(self.threat)

    def check(self, model: nn.Module) -> None:
        """Refuse, before any work, a model, samples and a threat that don't go together."""
        with frozen(model, self.seed), restored(model):
            for member in map(without_target, members(self.threat)):
                if not isinstance(member, Precomputed):
                    self.modality.check(model, self.samples, member)
            if self.ordinary is not None:
                self.modality.check(model, self.ordinary, None)
        scores = self._some_scores(model)
        outputs, names = scores.shape[1], preparation_of(model).labels
        if names and len(names) != outputs:
            raise InputError(f"the model has {outputs} outputs, but {len(names)} labels")
        task = self.modality.task_of(self.samples)
        task.check_labels(self.samples.labels[self.samples.ids], scores)
        for member in members(self.threat):
            if isinstance(without_target(member), Precomputed):
                sets_for(model, self.threat, self.samples, self.seed, self.classes, outputs)
            if (targets := self._targets(member)) is not None:
                check_labels(targets, outputs, "targets")

    def run(self, candidates: Sequence[Candidate]) -> list[Result]:
        """Return a result for each candidate. The first is the undefended model."""
        return self.submit(candidates).start_defences().results()

    def submit(self, candidates: Sequence[Candidate]) -> UndefendedStarted:
        """Begin `run`, which goes in steps so that workers can have several under way."""
        if self.threat is None:
            started = self._submit_unchanged(candidates)
        elif isinstance(self.threat, Precomputed):
            started = self._submit_sets(candidates)
        elif self.ordinary is not None:
            started = self._submit_fixed(candidates, self.ordinary)
        else:
            return self._submit_attacks(candidates)
        return UndefendedStarted(lambda: started)

    def _submit_attacks(self, candidates: Sequence[Candidate]) -> UndefendedStarted:
        """Attack the undefended model under each member of the threat, and then the defences."""
        undefended, *defences = candidates
        threats = members(self.threat)
        pending = [self._submit_shards(undefended, threat) for threat in threats]

        def start_defences() -> AllStarted:
            started = []
            for threat, wait_for_baseline in zip(threats, pending, strict=True):
                baseline = wait_for_baseline()
                defended = [self._submit_shards(defence, threat, baseline) for defence in defences]
                started.append((threat, baseline, defended))

            def results() -> list[Result]:
                by_member = [
                    [baseline, *(self._paired(undefended, threat, wait()) for wait in defended)]
                    for threat, baseline, defended in started
                ]
                settings = threat_settings(self.threat)
                by_candidate = zip(*by_member, strict=True)
                return [worst_case(results, settings) for results in by_candidate]

            return AllStarted(results)

        return UndefendedStarted(start_defences)

    def _submit_unchanged(self, candidates: Sequence[Candidate]) -> AllStarted:
        """Score each candidate on the samples as they are."""
        pending = [self._submit_shards(candidate, None, search=False) for candidate in candidates]

        def results() -> list[Result]:
            undefended, *defended = (wait() for wait in pending)
            return [undefended, *(replace(result, baseline=undefended) for result in defended)]

        return AllStarted(results)

    def _submit_fixed(self, candidates: Sequence[Candidate], test: Samples) -> AllStarted:
        """Measure plain accuracy on the fixed set, and on the `test` samples as `clean`."""
        pending = [
            replace(self, samples=samples, ordinary=None).submit(candidates)
            for samples in (self.samples, test)
        ]

        def results() -> list[Result]:
            fixed, ordinary = (started.start_defences().results() for started in pending)
            return list(map(_beside_ordinary, fixed, ordinary))

        return AllStarted(results)

    def _submit_sets(self, candidates: Sequence[Candidate]) -> AllStarted:
        """Measure plain accuracy on the test samples, and on as many of each corrupted copy."""
        model = candidates[0].model
        outputs = self._some_scores(model).shape[1]
        sets = sets_for(model, self.threat, self.samples, self.seed, self.classes, outputs)
        copies = [copy.samples.split(len(self.samples), self.seed)[0] for copy in sets]
        assessments = [replace(self, samples=samples) for samples in (self.samples, *copies)]
        pending = [
            [
                assessment._submit_shards(candidate, self.threat, search=False)
                for assessment in assessments
            ]
            for candidate in candidates
        ]
        made_from_test = from_test(self.threat)
        ids = self.samples.ids if made_from_test else copies[0].ids - sets[0].samples.ids[0]
        label = f"Scoring {threat_name(threat_settings(self.threat))}"

        def mean_result(waits: list[Callable[[], Result]]) -> Result:
            ordinary, *corrupted = (wait() for wait in track(waits, label))
            return mean_over_sets(sets, ids, made_from_test, ordinary, corrupted)

        def results() -> list[Result]:
            undefended, *defended = map(mean_result, pending)
            return [undefended, *(replace(result, baseline=undefended) for result in defended)]

        return AllStarted(results)

    def _submit_shards(
        self, candidate: Candidate, threat: Any, other: Result | None = None, search: bool = True
    ) -> Callable[[], Result]:
        """Start on one model and one threat, and return the function that waits for the result.

        The model also meets the worst inputs of `other`, which becomes the result's baseline.
        """
        size, targets = self.modality.shard_size(self.samples), self._targets(threat)
        if isinstance(threat, Precomputed):
            # Fixed copies are only scored, and to hash them would be to make them twice.
            shard_rows = list(torch.arange(len(self.samples)).split(size))
        else:
            shard_rows = self._shuffled_rows
        jobs = []
        for number, rows in enumerate(shard_rows):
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
        label = f"Scoring {candidate.name}"
        if threat is not None:
            label = f"Attacking {candidate.name}: {threat_name(threat_settings(threat))}"
        records = candidate.store.start_all(jobs, label)

        def wait() -> Result:
            shards = ShardResults.read(records(), shard_rows)
            result = assemble(shards, self.modality, self.samples, threat, self.classes)
            return replace(result, baseline=other)

        return wait

    @cached_property
    def _shuffled_rows(self) -> list[Tensor]:
        return shuffled_by_content(self.samples, self.modality.shard_size(self.samples), self.seed)

    def _paired(self, undefended: Candidate, threat: Any, defended: Result) -> Result:
        """Return `defended`, beside an undefended model that has met its worst inputs too."""
        if not (self.modality.transfer_first and defended.baseline):
            return defended
        exposed = self._submit_shards(undefended, threat, defended, search=False)()
        exposed = replace(exposed, samples=exposed.samples.drop(columns="oblivious"), baseline=None)
        return replace(defended, baseline=worst_case([defended.baseline, exposed], defended.threat))

    def _some_scores(self, model: nn.Module) -> Tensor:
        """Return the model's scores on two samples."""
        with frozen(model, self.seed), restored(model):
            inputs = self.modality.prepare(model, self.samples.take(slice(_PROBED))[0])[0]
            return self.modality.scorer(model, inputs)(inputs[:2])

    def _targets(self, threat: Any) -> Tensor | None:
        """Return the class that the attacker must reach for each sample, if the threat has any."""
        if not isinstance(threat, WithTarget):
            return None
        labels, target = self.samples.labels[self.samples.ids], threat.target
        if type(self.modality.task_of(self.samples)) is not Classes:
            raise InputError("a target needs one class per sample, as the task classes has")
        if isinstance(target, str):
            if not self.classes:
                raise InputError(f"the target {target!r} names no one class: give its number")
            (target,) = columns_by_name([target], self.classes, False)
        if isinstance(target, tuple) and len(target) != len(labels):
            raise InputError(f"there are {len(labels)} samples but {len(target)} targets")
        targets = torch.tensor(target).expand(len(labels)).clone()
        equal = targets == labels
        # With one target for all, the samples of that class are merely left out of the figures.
        if equal.all() or (isinstance(target, tuple) and equal.any()):
            row = int(equal.int().argmax())
            raise InputError(f"the target of sample {row} equals its label, {int(labels[row])}")
        return targets


def _beside_ordinary(fixed: Result, ordinary: Result) -> Result:
    """Give the result on a fixed set, and its baseline, the clean accuracy of the test set."""
    baseline = fixed.baseline
    if baseline and ordinary.baseline:
        baseline = replace(baseline, ordinary=ordinary.baseline.clean)
    # A fixed set is made to put the model near chance, so only the test set can raise that doubt.
    findings = [finding for finding in fixed.diagnostics if finding.code != AT_CHANCE]
    findings += [finding for finding in ordinary.diagnostics if finding.code == AT_CHANCE]
    return replace(fixed, ordinary=ordinary.clean, baseline=baseline, diagnostics=findings)
