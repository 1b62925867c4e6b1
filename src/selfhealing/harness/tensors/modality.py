"""Images, signals and rows of tables: any input that is a tensor of numbers."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, ClassVar, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from selfhealing._internal.models.scorer import run_checked
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.batches import batch_size_for
from selfhealing._internal.torch.state import seeded
from selfhealing.api.attack import MinimumNorm, PassCounter
from selfhealing.api.closed_loop import ABSTAIN, Voting, vote_of
from selfhealing.api.data import Model, Samples
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Evidence, Finding, Judging, Modality, ModelAndData
from selfhealing.api.options import Number
from selfhealing.api.region import Region, clipped
from selfhealing.api.scores import main_tensor, placement
from selfhealing.api.table import ColumnThreat
from selfhealing.api.task import PredictionTask
from selfhealing.api.tasks import Amounts, Classes, Masks, with_shorthands
from selfhealing.api.threat import Corruption, Threat, corrupt, edges
from selfhealing.harness.evaluation.breakdown import CHANGE
from selfhealing.harness.evaluation.judge import Judge
from selfhealing.harness.evaluation.mean_error import MeanError
from selfhealing.harness.evaluation.proposals import validate_form, validate_proposals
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
from selfhealing.harness.healing.tensor_healer import TensorHealer
from selfhealing.harness.inputs.batches import batches
from selfhealing.harness.inputs.labels import as_trained, shows_amounts
from selfhealing.harness.inputs.shorthands import model_table
from selfhealing.harness.inputs.threats import parse_threat, within
from selfhealing.harness.tensors import experiments

_SMALLEST_SHARD, _LARGEST_SHARD = 16, 512
_SHARD_VALUES = 2**23
"""A shard's inputs take about 32 MiB at most, which bounds the attacks' own memory."""
_SMALL_MODEL = 2**15
"""With fewer weights than this, a pass over a table's rows costs little more than its overhead."""
_SMALL_MODEL_ROWS, _SMALL_MODEL_VALUES = 2048, 2**15
"""So such a model gets batches of up to this many samples and values."""
_PROBED_LABELS = 1024
"""The labels that are read to tell amounts from classes."""
_FEWEST_DRAWS, _EXPECTED_ERRORS = 100, 10
"""With `rho`, a sample gets enough random draws to show this many errors at that very rate."""


class Tensors(Modality, Evaluation):
    """Threats are regions to search, or corruptions to apply."""

    tolerance: Number | None = Field(default=None, ge=0)
    """With amounts as labels: the largest error that counts as right."""
    ignore_index: int | None = None
    """With masks as labels: the value of pixels that don't count. The default is 255."""
    transfer_first: ClassVar[bool] = False

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        """Claim no model, since this is the fallback."""
        return False

    def bound(self, model: nn.Module) -> "Tensors":
        if self.attacks is None or self.effort == "standard":
            return self
        return self.model_copy(update={"attacks": with_effort(self.attacks, "effort", self.effort)})

    @property
    def named_task(self) -> PredictionTask | None:
        """The task that the options name. None stands for the one that the labels show."""
        task = with_shorthands(self.task, self.tolerance, self.ignore_index)
        return None if type(task) is Classes else task

    def task_of(self, samples: Samples) -> PredictionTask:
        return self.named_task or samples.task

    def healer(self) -> TensorHealer:
        return TensorHealer(self, self.bounds, self.tolerance, self.ignore_index, self.task)

    def read(self, data: Any, model: nn.Module) -> Samples:
        task = self.named_task
        if isinstance(data, Samples):
            if isinstance(task, Amounts | Masks):
                raise InputError(
                    "this data set has classes: give amounts or masks as (inputs, labels)"
                )
            if not data.is_ragged:  # which `check` refuses
                within(_extremes(data, self.shard_size(data)), self.bounds)
            samples = data
            if task is not None:
                samples = replace(
                    data, labels=task.labels_from(data.labels, data.take(slice(1))[0])
                )
        else:
            inputs, given = test_set(data, model, self.bounds)
            apparent = Masks() if given.ndim > 2 and self.task is None else Classes()
            labels = (task or apparent).labels_from(given, inputs)
            samples = Samples(inputs, labels, torch.arange(len(labels)))
        return samples if task else as_trained(samples, model)

    def without_threat(self, model: nn.Module, data: Any) -> "Tensors":
        """Drop the default bounds, and judge amounts that have no tolerance by their error."""
        changes: dict[str, Any] = {} if "bounds" in self.model_fields_set else {"bounds": None}
        task = with_shorthands(self.task, self.tolerance, self.ignore_index)
        if task is None and not isinstance(data, Samples):
            inputs, labels = next(batches(data, model, _PROBED_LABELS))
            output = main_tensor(run_checked(model, inputs[[0, -1]]))
            task = Amounts() if labels is not None and shows_amounts(labels, output) else None
        if type(task) is Amounts and task.tolerance is None:
            changes["task"] = MeanError()
        return self.model_copy(update=changes)

    def check(self, model: nn.Module, samples: Samples, threat: Any) -> None:
        if samples.is_ragged:
            raise InputError("a threat needs inputs of one shape: cut or pad them to one size")
        if self.rho is not None and not self.task_of(samples).decisive:
            raise InputError("rho needs samples that are simply right or wrong")
        if isinstance(threat, Threat):
            threat.around(samples.take(slice(1))[0].float(), self.bounds)
        elif threat is not None and not isinstance(threat, Corruption):
            raise InputError(f"{repr(threat)[:60]} is neither a threat to tensors nor a corruption")

    def shard_size(self, samples: Samples) -> int:
        fitting = _SHARD_VALUES // samples.take(slice(1))[0].numel()
        return max(_SMALLEST_SHARD, min(_LARGEST_SHARD, fitting))

    def prepare(self, model: nn.Module, inputs: Tensor) -> tuple[Tensor, PassCounter]:
        device, dtype = placement(model)
        inputs = inputs.to(device, torch.promote_types(dtype or inputs.dtype, torch.float32))
        size = self.batch_size or _default_batch_size(model, inputs)
        return clipped(inputs, edges(self.bounds, inputs)), PassCounter(size)

    def scorer(self, model: nn.Module, inputs: Tensor) -> Callable[[Tensor], Tensor]:
        return (self.named_task or Classes()).scorer(model, inputs)

    def validate_proposals(
        self, threat: Any, source: str, originals: Tensor, proposals: Any
    ) -> Tensor:
        if isinstance(threat, Threat):
            return validate_proposals(source, threat.around(originals, self.bounds), proposals)
        return validate_form(source, originals, edges(self.bounds, originals), proposals)

    def search(self, model: nn.Module, threat: Any, judge: Judging, seed: int) -> Evidence:
        judge = cast(Judge, judge)
        if not isinstance(threat, Threat):
            with seeded(seed):  # the same noise for every model
                judge.impose("corruption", corrupt(threat, judge.inputs.clone(), self.bounds))
            return Evidence()
        region = threat.around(judge.inputs, self.bounds)
        can_move = (region.box[0] < region.box[1]).any()
        evidence = self._search_region(model, region, judge) if can_move else Evidence()
        if self.rho is not None:
            rate = _random_error_rate(judge, region, self.rho)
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
            # A transferred input may be nearer than any that the search found.
            fooled_at = columns["distance"].where(judge.right < 0.5, torch.inf)
            nearest = columns["min_distance"].minimum(fooled_at)
            columns["min_distance"] = nearest.where(judge.clean.right >= 0.5, 0)
        if "certified" in columns and (columns["certified"] & (judge.right == 0)).any():
            del columns["certified"], columns["undecided"], evidence.counts["solved"]
            evidence.findings.append(findings.PROOF_BROKEN)
        if (vote := vote_of(model)) and type(judge.criterion) is Classes:
            _certify(vote, region, judge, evidence)

    def columns(self, threat: Any, samples: Samples, worst: Samples) -> dict[str, Sequence[Any]]:
        if not isinstance(threat, ColumnThreat):
            return {}
        changes = threat.changes(samples.take()[0], worst.take()[0])
        return {CHANGE + name: values for name, values in changes.items()}

    def conclude(
        self, threat: Any, counts: Counter[str], samples: int
    ) -> tuple[str, list[Finding]]:
        if counts["solved"] == samples:
            return findings.solved(samples, counts["undecided"]), []
        default_suite = self.attacks is None
        sentence = findings.checked(counts, default_suite)
        return sentence, list(findings.from_counts(counts, samples, default_suite))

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

    def _search_region(self, model: nn.Module, region: Region, judge: Judge) -> Evidence:
        """Solve the model if it is a tree ensemble, and attack whatever that leaves open."""
        suite, evidence = self._suite(model, region, judge), Evidence()
        solver, solved = self._solve_trees(model, region, judge, evidence)
        if solved is None or (judge.right > solved.proven.float()).any():
            suite.run()
            evidence.findings += suite.findings()
        if minimum_norm_attack := self._minimum_norm_attack():
            nearest = Nearest(suite)
            nearest.minimise(minimum_norm_attack)
            if self.attacks is None:
                nearest.confirm(solver)
            evidence.columns["min_distance"] = nearest.distances
        amounts = isinstance(judge.criterion, Amounts)
        if amounts:
            raise_errors(suite, judge.everyone[~solved.finished] if solved else judge.everyone)
        if solved:
            # One example settles a classifier's sample. A regressor's worst error may be larger.
            undecided = ~solved.finished & ((judge.right > 0) | amounts)
            evidence.columns |= {"certified": solved.proven, "undecided": undecided}
            evidence.counts.update(solved=len(undecided), undecided=int(undecided.sum()))
            return evidence
        suite.test_unbounded()
        evidence.counts.update(suite.counts)
        if self.planted:
            planted_test(suite, self._suite, evidence)
        return evidence

    def _solve_trees(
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
        """Probe the model, and return the suite that will attack it.

        A smoothed model is attacked through its noisy voter, and a file through its twin.
        """
        vote = vote_of(model)
        attacked, notes = stand_in(self.scorer, vote.voter if vote else model, region)
        target = replace(judge.model, forward=self.scorer(attacked, region.centre))
        probed = survey(target, region, random=judge.random or vote is not None)
        probed.findings += notes
        return Suite(judge, region, probed, self.attacks, self.effort)

    def _minimum_norm_attack(self) -> MinimumNorm | None:
        """Return the first such attack that the user chose or, for a curve, the default one."""
        for attack in self.attacks or ():
            if isinstance(attack, MinimumNorm):
                return attack
        return build("attack", "fmn") if self.curve else None


def _extremes(samples: Samples, batch_size: int) -> Tensor:
    """Return the least and the most of each input value, as a batch of two."""
    extremes: list[Tensor] = []
    for inputs, _ in batches(samples, nn.Identity(), batch_size):
        extremes = [torch.stack(torch.cat([*extremes, inputs]).aminmax(dim=0))]
    return extremes[0]


def _default_batch_size(model: nn.Module, inputs: Tensor) -> int:
    size = batch_size_for(inputs)
    if sum(weight.numel() for weight in model.parameters()) >= _SMALL_MODEL:
        return size
    return max(size, min(_SMALL_MODEL_ROWS, _SMALL_MODEL_VALUES // inputs[0].numel()))


def _random_error_rate(judge: Judge, region: Region, rho: float) -> Tensor:
    """Return each sample's rate of errors on uniformly random points of its region."""
    draws = max(_FEWEST_DRAWS, ceil(_EXPECTED_ERRORS / rho))
    right = [judge.outcome(region.uniform(), judge.labels).right for _ in range(draws)]
    return 1 - torch.stack(right).cpu().double().mean(0)


def _certify(vote: Voting, region: Region, judge: Judge, evidence: Evidence) -> None:
    """Add the proven L2 radius of each right answer, and whether it covers the threat's region."""
    classes, radii = vote.certify(judge.inputs)
    radii = radii * (classes == judge.labels)
    certified = radii > region.longest()
    evidence.counts["certified but broken"] = int((certified & (judge.right == 0)).sum())
    evidence.columns |= {
        "certified": certified & (judge.right > 0),
        "certified_radius": radii,
        "abstained": classes == ABSTAIN,
    }
