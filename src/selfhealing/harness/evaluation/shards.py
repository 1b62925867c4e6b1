"""Which samples share a shard, and the work on one.

That work depends on its arguments alone, so it can be stored.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from hashlib import blake2b
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing.api.attack import PassCounter, Target
from selfhealing.api.closed_loop import vote_of
from selfhealing.api.criterion import Criterion
from selfhealing.api.data import Samples
from selfhealing.api.layout import apparent_channels
from selfhealing.api.modality import Evidence, Finding, Modality
from selfhealing.api.tasks import Classes, Targeted
from selfhealing.harness.core.guard import frozen, repeatable_kernels, restored
from selfhealing.harness.core.storage import Record
from selfhealing.harness.evaluation.judge import Judge, Judgement
from selfhealing.harness.evaluation.stability import RANDOM, instability, stateful

WORST = "adversarial"
"""The key of the worst inputs: in a record's tensors or, if they aren't tensors, in its notes."""


@dataclass(frozen=True)
class Shard:
    """Some samples under one threat. They are read only when the work begins."""

    modality: Modality
    samples: Samples
    threat: Any
    targets: Tensor | None
    transferred: Samples | None
    """The worst inputs that were found for another model."""
    search: bool
    """False if only `transferred`, if any, is to be tried."""
    seed: int

    def attack(self, model: nn.Module) -> Record:
        """Attack the samples, and return their outcomes, their worst inputs and the findings."""
        with frozen(model, self.seed), repeatable_kernels(), restored(model) as changed_state:
            inputs, labels = self.samples.take()
            inputs, counter = self.modality.prepare(model, inputs)
            labels = labels.to(inputs.device if isinstance(inputs, Tensor) else "cpu")
            aims = labels if self.targets is None else self.targets.to(labels)
            criterion = self.modality.task_of(self.samples) if self.targets is None else Targeted()
            findings = self._instability(model, inputs, counter, changed_state)
            target = Target(self.modality.scorer(model, inputs), counter, criterion=criterion)
            validate = partial(self.modality.validate_proposals, self.threat)
            judge = Judge(
                target, validate, inputs, aims, RANDOM in findings, repeatable=not findings
            )
            clean = judge.clean
            if self.targets is not None:  # only samples that are right are worth driving to theirs
                clean = judge.outcome(inputs, labels, Classes())
                judge.right = judge.right.minimum(clean.right)
            evidence, oblivious = self._transfer_and_search(model, judge)
            stages = {"clean": clean, "oblivious": oblivious, "robust": judge.final()}
            if names := changed_state():
                findings.append(stateful(names))
        columns = {**evidence.columns, **_outcomes(criterion, stages), "margin": judge.margins}
        if self.targets is not None:
            columns["target"] = aims
            # A sample whose label is the target already keeps its clean outcome.
            for stage in {"oblivious", "robust"} & columns.keys():
                columns[stage] = columns[stage].where(aims != labels, clean.right)
        notes = {
            "sources": judge.sources,
            "counts": {**evidence.counts, "forward": counter.forward, "backward": counter.backward},
            "findings": [asdict(finding) for finding in (*findings, *evidence.findings)],
        }
        if self.search or self.transferred is not None:
            if isinstance(inputs, Tensor):
                columns[WORST] = judge.points
            else:
                notes[WORST] = judge.points
        return Record({name: values.cpu() for name, values in columns.items()}, notes)

    def _instability(
        self, model: nn.Module, inputs: Any, counter: PassCounter, changed: Callable[[], list[str]]
    ) -> list[Finding]:
        """Test whether the model's scores depend on anything but the input."""
        # A smoothed model's vote counts as deterministic. Its voter is random by design.
        vote = vote_of(model)
        probed = Target(self.modality.scorer(vote.voter if vote else model, inputs), counter)
        findings = instability(model, probed, inputs, changed)
        return [finding for finding in findings if not (vote and finding == RANDOM)]

    def _transfer_and_search(
        self, model: nn.Module, judge: Judge
    ) -> tuple[Evidence, Judgement | None]:
        """Submit all proposals. Return the evidence, and the outcome on any transferred inputs."""
        modality, oblivious, evidence = self.modality, None, Evidence()
        if self.transferred is not None:
            points = modality.prepare(model, self.transferred.take()[0])[0]
            if modality.transfer_first:
                points, oblivious, _ = judge.examine("transfer", judge.everyone, points)
                judge.keep("transfer", judge.everyone, points, oblivious)
            else:
                oblivious = judge.outcome(points, judge.labels)
        if self.search:
            evidence = modality.search(model, self.threat, judge, self.seed)
            if oblivious is not None and not modality.transfer_first:
                evidence.counts["transfer"] = judge.submit("transfer", judge.everyone, points)
            modality.review(model, self.threat, judge, evidence)
        return evidence, oblivious


def _outcomes(criterion: Criterion, stages: dict[str, Judgement | None]) -> dict[str, Tensor]:
    """Return each stage's columns. A sample counts only as far as it did at every earlier stage."""
    judged = {stage: judgement for stage, judgement in stages.items() if judgement}
    columns = criterion.columns({stage: judgement.answers for stage, judgement in judged.items()})
    if criterion.decisive:
        right = judged["clean"].right
        for stage, judgement in judged.items():
            right = right.minimum(judgement.right)
            columns[stage] = right
    return columns


def shuffled_by_content(samples: Samples, size: int, seed: int) -> list[Tensor]:
    """Return the rows of each shard, in a random order that the rows' own order has no part in.

    A corruption is applied to a whole shard, and may take a spread, a range or another row's cell
    from it. An attack goes by what a trial on some of a shard brought. So each shard must be a
    fair sample of the data, and none may be a small remainder.
    """
    keys = [
        blake2b(content + label.tobytes(), digest_size=8).digest()
        for inputs, labels in samples.batches(size)
        for content, label in zip(_contents(inputs), labels.numpy(), strict=True)
    ]
    ranked = torch.from_numpy(np.frombuffer(b"".join(keys), "<u8").argsort(kind="stable"))
    shuffle = torch.randperm(len(ranked), generator=torch.Generator().manual_seed(seed))
    return list(ranked[shuffle].tensor_split(ceil(len(ranked) / size)))


def _contents(inputs: Any) -> list[bytes]:
    """Return each input's bytes, which are the same for either layout of a picture."""
    if not isinstance(inputs, Tensor):
        return [json.dumps(sample).encode() for sample in inputs]
    inputs = inputs.movedim(-1, 1) if apparent_channels(inputs) == "last" else inputs
    return [sample.tobytes() for sample in inputs.float().cpu().numpy()]
