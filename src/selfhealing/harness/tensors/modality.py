"""Images, signals and rows of tables: any input that is a tensor of numbers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, ClassVar, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from selfhealing._internal.models.scorer import Scorer
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.batches import batch_size_for
from selfhealing._internal.torch.state import seeded
from selfhealing.api.attack import MinimumNorm, PassCounter
from selfhealing.api.criterion import Criterion
from selfhealing.api.data import Model, Samples
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Evidence, Finding, Judging, Modality, ModelAndData
from selfhealing.api.options import Number
from selfhealing.api.region import Region, clipped
from selfhealing.api.scores import placement
from selfhealing.api.table import ColumnThreat
from selfhealing.api.tasks import Amounts, criterion_for
from selfhealing.api.threat import Corruption, Threat, edges
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.proposals import validate_form, validate_proposals
from selfhealing.harness.evaluation.result import CHANGE
from selfhealing.harness.evaluation.settings import Evaluation, test_set, with_effort
from selfhealing.harness.evaluation.suite import findings
from selfhealing.harness.evaluation.suite.default_suite import Suite
from selfhealing.harness.evaluation.suite.distances import Nearest
from selfhealing.harness.evaluation.suite.errors import raise_errors
from selfhealing.harness.evaluation.suite.planted import planted_test
from selfhealing.harness.evaluation.suite.twins import stand_in
from selfhealing.harness.evaluation.suite.views import survey
from selfhealing.harness.evaluation.trees.cuts import Inexact
from selfhealing.harness.evaluation.trees.exact import Solved, TreeSolver, not_exact
from selfhealing.harness.healing.smoothing import ABSTAIN, Vote, vote_of
from selfhealing.harness.healing.tensor_healer import TensorHealer
from selfhealing.harness.inputs.batches import batches
from selfhealing.harness.inputs.labels import as_trained
from selfhealing.harness.inputs.shorthands import model_table
from selfhealing.harness.inputs.task_labels import task_labels
from selfhealing.harness.inputs.threats import parse_threat, within
from selfhealing.harness.tensors import experiments


class Tensors(Modality, Evaluation):
    """Threats are regions to search, or corruptions to apply."""

    tolerance: Number | None = Field(default=None, ge=0)
    """With amounts as labels: the largest error that counts as right."""
    ignore_index: int | None = None
    """With masks as labels: the value of pixels that don't count. The default is 255."""
    transfer_first: ClassVar[bool] = False

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        """It is the fallback, so it claims no model."""
        return False

    def bound(self, model: nn.Module) -> "Tensors":
        if self.attacks is None or self.effort == "standard":
            return self
        return self.model_copy(update={"attacks": with_effort(self.attacks, "effort", self.effort)})

    def healer(self) -> TensorHealer:
        return TensorHealer(self, self.bounds)

    def read(self, data: Any, model: nn.Module) -> Samples:
        if not isinstance(data, Samples):
            inputs, labels = test_set(data, model, self.bounds)
            labels = task_labels(labels, inputs, self.tolerance, self.ignore_index)
            return as_trained(Samples(inputs, labels, torch.arange(len(labels))), model)
        if self.tolerance is not None or self.ignore_index is not None:
            raise InputError("this data set has classes: give amounts or masks as (inputs, labels)")
        extremes = None
        for inputs, _ in batches(data, nn.Identity(), self.shard_size(data)):
            seen = inputs if extremes is None else torch.cat([extremes, inputs])
            extremes = torch.stack(seen.aminmax(dim=0))
        within(cast(Tensor, extremes), self.bounds)
        return as_trained(data, model)

    def threat(self, spec: Any) -> Any:
        if spec is None:
            raise InputError("give either eps, such as eps=8/255, or a threat or a corruption")
        return spec

    def check(self, model: nn.Module, samples: Samples, threat: Any) -> None:
        if self.rho is not None and not criterion_for(samples.labels).decisive:
            raise InputError("rho needs samples that are simply right or wrong")
        if isinstance(threat, Threat):
            threat.around(samples.take(slice(1))[0].float(), self.bounds)
        elif not isinstance(threat, Corruption):
            raise InputError(f"{repr(threat)[:60]} is neither a threat to tensors nor a corruption")

    def shard_size(self, samples: Samples) -> int:
        """Up to 512 samples and about 32 MiB, which bounds the attacks' own memory."""
        return max(16, min(512, 2**23 // samples.take(slice(1))[0].numel()))

    def prepare(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, PassCounter]:
        device, dtype = placement(model)
        inputs = inputs.to(device, torch.promote_types(dtype or inputs.dtype, torch.float32))
        # A small model's pass over a table's rows costs little more than its overhead.
        small = sum(each.numel() for each in model.parameters()) < 2**15
        rows = min(2048, 2**15 // inputs[0].numel()) * small
        size = self.batch_size or max(batch_size_for(inputs), rows)
        return clipped(inputs, edges(self.bounds, inputs)), PassCounter(size)

    def scorer(self, model: nn.Module, inputs: Tensor) -> Callable[[Tensor], Tensor]:
        return Scorer.probe(model, inputs, self.tolerance is not None)

    def validate_proposals(
        self, threat: Any, source: str, originals: Tensor, proposals: Any
    ) -> Tensor:
        if isinstance(threat, Threat):
            return validate_proposals(source, threat.around(originals, self.bounds), proposals)
        return validate_form(source, originals, edges(self.bounds, originals), proposals)

    def search(self, model: nn.Module, threat: Any, judge: Judging, seed: int) -> Evidence:
        judge = cast(Judge, judge)
        if not isinstance(threat, Threat):
            limits = edges(self.bounds, judge.inputs)
            with seeded(seed):  # the same noise for every model
                judge.impose(
                    "corruption", clipped(threat.apply(judge.inputs.clone(), limits), limits)
                )
            return Evidence()
        region, evidence = threat.around(judge.inputs, self.bounds), Evidence()
        if (region.box[0] < region.box[1]).any():
            evidence = self._searched(model, region, judge)
        if self.rho is not None:
            draws = max(100, ceil(10 / self.rho))
            right = (judge.outcome(region.uniform(), judge.labels).right for _ in range(draws))
            rate = 1 - torch.stack(list(right)).cpu().double().mean(0)
            evidence.columns |= {"error_rate": rate, "probabilistic": rate <= self.rho}
        return evidence

    def review(self, model: nn.Module, threat: Any, judge: Judging, evidence: Evidence) -> None:
        judge, columns = cast(Judge, judge), evidence.columns
        if not isinstance(threat, Threat):
            columns["distance"] = (judge.points - judge.inputs).flatten(1).abs().amax(1)
            return
        region = threat.around(judge.inputs, self.bounds)
        columns["distance"] = region.distance(judge.points)
        if "min_distance" in columns:
            known = columns["distance"].where(judge.right < 0.5, torch.inf)
            nearest = columns["min_distance"].minimum(known)
            columns["min_distance"] = nearest.where(judge.clean.right >= 0.5, 0)
        if "certified" in columns and (columns["certified"] & (judge.right == 0)).any():
            del columns["certified"], columns["undecided"], evidence.counts["solved"]
            evidence.findings.append(findings.PROOF_BROKEN)
        if (vote := vote_of(model)) and type(judge.criterion) is Criterion:
            _certify(vote, region, judge, evidence)

    def columns(self, threat: Any, samples: Samples, worst: Samples) -> dict[str, Sequence[Any]]:
        if not isinstance(threat, ColumnThreat):
            return {}
        changes = threat.changes(samples.take()[0], worst.take()[0])
        return {CHANGE + name: values for name, values in changes.items()}

    def conclude(
        self, threat: Any, counts: Counter[str], samples: int
    ) -> tuple[str, list[Finding]]:
        default = self.attacks is None
        if counts["solved"] == samples:
            return findings.solved(samples, counts["undecided"]), []
        found = list(findings.from_counts(counts, samples, default))
        return findings.checked(counts, default), found

    @classmethod
    def experiment_model(cls, spec: Any) -> Any:
        return build("model", model_table(spec), Model)

    @classmethod
    def experiment_threat(cls, spec: Any) -> Any:
        return parse_threat(spec)

    @classmethod
    def check_experiment(cls, experiment: Any) -> None:
        experiments.check_experiment(experiment)

    @classmethod
    def load_experiment(
        cls, experiment: Any, device: torch.device, cache: dict[str, Any]
    ) -> ModelAndData:
        return experiments.load_experiment(experiment, device, cache)

    def _searched(self, model: nn.Module, region: Region, judge: Judge) -> Evidence:
        suite, evidence = self._suite(model, region, judge), Evidence()
        solver, solved = self._solved(model, region, judge, evidence)
        if solved is None or (judge.right > solved.proven.float()).any():
            suite.run()
            evidence.findings += suite.findings()
        if minimal := self._minimum_norm():
            nearest = Nearest(suite)
            nearest.minimise(minimal)
            if self.attacks is None:
                nearest.confirm(solver)
            evidence.columns["min_distance"] = nearest.distances
        amounts = isinstance(judge.criterion, Amounts)
        if amounts:
            raise_errors(suite, judge.everyone[~solved.finished] if solved else judge.everyone)
        if solved:
            undecided = ~solved.finished & ((judge.right > 0) | amounts)
            evidence.columns |= {"certified": solved.proven, "undecided": undecided}
            evidence.counts.update(solved=len(undecided), undecided=int(undecided.sum()))
            return evidence
        suite.unbounded()
        evidence.counts.update(suite.counts)
        if self.planted:
            planted_test(suite, self._suite, evidence)
        return evidence

    def _solved(
        self, model: nn.Module, region: Region, judge: Judge, evidence: Evidence
    ) -> tuple[TreeSolver, Solved] | tuple[None, None]:
        """Solve a tree ensemble. Where it can't be solved, `evidence` is told why."""
        try:
            if self.attacks or not (solver := TreeSolver.of(model, region, self.effort)):
                return None, None
            if self.planted:
                raise InputError(
                    "planted tests attacks, and trees are solved exactly: leave it out"
                )
            return solver, solver.run(judge, region)
        except Inexact as cause:
            evidence.findings.append(not_exact(cause))
            return None, None

    def _suite(self, model: nn.Module, region: Region, judge: Judge) -> Suite:
        """A smoothed model is attacked through its noisy voter, and a file through its twin."""
        attacked = vote.voter if (vote := vote_of(model)) else model
        attacked, notes = stand_in(self.scorer, attacked, region)
        real = replace(judge.model, forward=self.scorer(attacked, region.centre))
        found = survey(real, region, judge.random or vote is not None)
        found.findings += notes
        return Suite(judge, region, found, self.attacks, self.effort)

    def _minimum_norm(self) -> MinimumNorm | None:
        chosen = [each for each in self.attacks or () if isinstance(each, MinimumNorm)]
        return chosen[0] if chosen else build("attack", "fmn") if self.curve else None


def _certify(vote: Vote, region: Region, judge: Judge, evidence: Evidence) -> None:
    """The proven L2 radius of each right answer, and whether it covers the threat's region."""
    classes, radii = vote.certify(judge.inputs)
    radii = radii * (classes == judge.labels)
    certified = radii > region.longest()
    evidence.counts["certified but broken"] = int((certified & (judge.right == 0)).sum())
    evidence.columns |= {
        "certified": certified & (judge.right > 0),
        "certified_radius": radii,
        "abstained": classes == ABSTAIN,
    }
