"""One setting's model, trained if the experiment asks, with its data and its defences."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.registry.defences import defended
from selfhealing._internal.registry.threats import members, without_target
from selfhealing.api.data import Samples, ThreatTrainer
from selfhealing.api.defence import ThreatAwareDefence
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Trace
from selfhealing.api.options import Options
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.identity import digest
from selfhealing.harness.core.storage import Record, Store
from selfhealing.harness.evaluation.assessment import Assessment
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.files import behaviour
from selfhealing.harness.healing.heal import fit_controller
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import healer_of
from selfhealing.harness.inputs.table_threats import on_table
from selfhealing.harness.robustness.baselines import Baseline
from selfhealing.harness.robustness.experiment import Defence, Robustness, modality_of

_TIMED_SAMPLES = 128


class Subject:
    def __init__(self, experiment: Robustness, device: torch.device, kept: dict[str, Any]) -> None:
        self.experiment, self.kept = experiment, kept
        self.loaded = loaded = modality_of(experiment.data).load_experiment(
            experiment, device, kept
        )
        self.model, self.modality, data = loaded.model, loaded.modality, loaded.data
        self.healer, self.classes = healer_of(self.modality), data.classes
        if loaded.train is None and experiment.may_test_on_all:
            data = replace(data, test=data.undivided or data.test)
        elif not len(data.train):
            raise InputError(
                "the data has no samples to fit on: to evaluate only, set defences = []"
            )
        elif data.undivided and loaded.train is None and not experiment.fits_defences:
            warnings.warn(
                f"only the {len(data.test):,} of {len(data.undivided):,} samples that heal leaves "
                "out are tested. If the controller was fitted on other data, add --new-data, or "
                "new_data = true in an experiment file",
                stacklevel=1,
            )
        self.test, self.ids = self.drawn(data.test)
        self.fitting = _subset(data.train, experiment.fit_samples, experiment.seed)
        self.defences = [
            self._bound_defence(each) if isinstance(each, Defence) else each
            for each in experiment.defences
        ]
        for defence in self.defences:
            if isinstance(defence, Defence):
                self.healer.check(defence)
        example = self.test.take(slice(1))[0]
        if loaded.train is not None:
            # Refusals come before training, but an untrained model's answers on texts mean nothing.
            if isinstance(example, Tensor):
                self._check_threats()
            loaded.train()
        shape = example.shape[1:] if isinstance(example, Tensor) else None
        self.identity = [*loaded.identity, behaviour(self.healer, self.model, shape)[0].half()]

    def _check_threats(self) -> None:
        seed = self.experiment.seed
        for threat in map(self.bound, self.experiment.threats):
            Assessment(self.modality, self.test, threat, seed, self.classes).check(self.model)

    def bound(self, threat: Any) -> Any:
        """Return `threat` with what it must know of the data: a table's columns."""
        encoding = self.loaded.encoding
        return on_table(threat, encoding) if encoding else threat

    def weights(self) -> Record:
        """Return the trained weights, as the run folder keeps them."""
        return Record(self.model.state_dict(), dict(self.loaded.notes))

    def drawn(self, samples: Samples) -> tuple[Samples, Tensor]:
        """The samples to run on, and each one's place in its data set."""
        chosen = _subset(samples, self.experiment.samples, self.experiment.seed)
        # Only a pair is read as amounts or masks, since a data set's own labels are classes.
        data = chosen if self.classes else chosen.take()
        return self.modality.read(data, self.model), chosen.ids

    def absent_classes(self, labels: Iterable[int]) -> list[str]:
        """Name the model's classes that none of `labels` is."""
        with frozen(self.model, 0):
            few = self.modality.prepare(self.model, self.test.take(slice(2))[0])[0]
            count = self.modality.scorer(self.model, few)(few).shape[1]
        names = dict(enumerate(self.classes))
        return [names.get(label, str(label)) for label in sorted({*range(count)} - {*labels})]

    def fit(self, defence: Defence) -> Healed:
        if self.kept.get("fitted to") != (key := digest(self.model, self.identity, self.fitting)):
            self.kept.update({"fitted to": key, "embeddings": {}})
        seed, reused = self.experiment.seed, self.kept["embeddings"]
        return fit_controller(self.healer, self.model, self.fitting, defence, seed, reused)

    def defend(self, baseline: Baseline, store: Store) -> nn.Module:
        """A module that is the model with other weights is kept in `store`. Any other can't be
        rebuilt from a file, so it is made again in each run."""
        defence, seed = baseline.defence, self.experiment.seed
        if isinstance(defence, ThreatAwareDefence):
            threats = map(self.bound, self.experiment.threats)
            plain = [without_target(member) for threat in threats for member in members(threat)]
            defence = defence.against(plain)
        data = replace(self.loaded.data, train=self.fitting)
        made = cache(partial(defended, defence, self.model, data, seed))

        def reweighted(weights: Mapping[str, Tensor]) -> nn.Module:
            (copy := deepcopy(self.model)).load_state_dict(weights)
            return copy

        def record() -> Record:
            weights = made().state_dict()
            if not all(
                isinstance(each, Tensor) and not each.is_quantized for each in weights.values()
            ):
                return Record()
            with suppress(RuntimeError):  # its weights have other names or shapes
                if digest(reweighted(weights)) == digest(made()):
                    return Record(weights)
            return Record()

        kept = store.fetch(record, defence, self.fitting, seed).tensors
        module = reweighted(kept) if kept else made()
        few = self.modality.prepare(self.model, self.fitting.take(slice(4))[0])[0]
        shapes = []
        for each in (deepcopy(module), self.model):  # a call may change the module's state
            with frozen(each, 0):
                shapes.append(tuple(self.modality.scorer(each, few)(few).shape))
        if shapes[0] != shapes[1]:
            raise InputError("its scores have shape {}, and the model's {}".format(*shapes))
        return module

    def overhead(self, model: nn.Module) -> float:
        """The defended forward pass's time over the plain one's."""
        batch = self.modality.timed_batch(self.model, self.test)
        if batch is None:
            samples = self.test.part(slice(_TIMED_SAMPLES))
            batch = self.healer.batches(self.model, samples, _TIMED_SAMPLES)[0][0]
        seconds = self.modality.timed_seconds
        with frozen(model, 0), frozen(self.model, 0):
            return self.healer.time_ratio(model, self.model, batch, seconds)

    def details(self, healed: Healed, result: Result) -> dict[str, Any]:
        """Further keys for a defence's row, among them the error by layer.

        That is the mean ‖attacked state − clean state‖ over the clean state's norm, where each
        system is compared with its own clean trajectory.
        """
        assert result.baseline is not None

        def states(samples: Samples, controlled: bool) -> list[Tensor]:
            size = (given := self.experiment.traced_samples) or self.modality.traced_samples
            batches = self.healer.batches(healed, samples.part(slice(size)), size)
            traced = batches if given else batches[:1]
            parts = (self.healer.states(healed, batch, controlled) for batch, _ in traced)
            return [torch.cat(site) for site in zip(*parts, strict=True)]

        with frozen(healed, 0):
            plain, clean = states(self.test, False), states(self.test, True)
            attacked = states(result.baseline.worst, False)
            trace = Trace(healed.law, healed.sites[0], plain[0], attacked[0])
            details = self.modality.row_details(trace, result.samples, self.classes)
            layers = {
                "sites": [site.name for site in healed.sites],
                "uncontrolled": _errors(plain, attacked),
                "oblivious": _errors(clean, states(result.baseline.worst, True)),
                "adaptive": _errors(clean, states(result.worst, True)),
            }
        return {**details, "layers": layers | details.get("layers", {})}

    def _bound_defence(self, defence: Defence) -> Defence:
        """`defence` with its threat, and the trainer's copy of that, bound to the data."""
        if defence.threat is None:
            return defence
        trainer: Any = defence.trainer
        if isinstance(trainer, ThreatTrainer) and isinstance(trainer, Options):
            threats = tuple(map(self.bound, trainer.threats))
            trainer = trainer.model_copy(update={"threats": threats})
        return defence.model_copy(update={"threat": self.bound(defence.threat), "trainer": trainer})


def _errors(clean: list[Tensor], moved: list[Tensor]) -> list[float]:
    return [
        float(((b - a).norm(dim=1) / a.norm(dim=1).clamp(min=1e-12)).nanmean())
        for a, b in zip(clean, moved, strict=True)
    ]


def _subset(samples: Samples, count: int | None, seed: int) -> Samples:
    return samples if count is None else samples.split(count, seed)[0]
