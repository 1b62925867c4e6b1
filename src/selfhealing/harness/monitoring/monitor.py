"""`Monitor`: a model that notices when its inputs change, says how badly and why, and heals."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from selfhealing._internal.models.arguments import positional_parameters
from selfhealing._internal.models.outside import described, outside_of
from selfhealing._internal.models.prepared import runnable
from selfhealing._internal.monitoring.diagnosis import (
    FEWEST_SAMPLES,
    MOST_SAMPLES,
    Diagnosis,
    diagnosis,
)
from selfhealing._internal.monitoring.observer import Observation
from selfhealing._internal.registry.lookup import Spec, build, describe
from selfhealing._internal.torch.batches import batch_size_for
from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.control import Rollout
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Options, parse
from selfhealing.api.scores import placement
from selfhealing.api.tensors import AnyTensors, Key, Tensors, as_arguments
from selfhealing.harness.healing.apparent_task import task_spec
from selfhealing.harness.healing.fitting import ModelFitting
from selfhealing.harness.healing.heal import settings_of
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import healer_for
from selfhealing.harness.healing.hooks import in_eval_mode_for_a_pass
from selfhealing.harness.healing.rollout import bind
from selfhealing.harness.monitoring import files, page
from selfhealing.harness.monitoring.calibration import calibrated, column_names, read_clean
from selfhealing.harness.monitoring.repair import AutoRepair, read_causes, repaired
from selfhealing.harness.monitoring.status import CLASS_MIX, Event, Point, Status
from selfhealing.harness.monitoring.stream import Stream

_TOO_EARLY = Diagnosis("there are too few samples yet to tell the cause")
_FEW_FOR_ACCURACY = "There are too few samples yet to estimate accuracy."
_DIAGNOSED_AGAIN = 4096
"""The cause is sought again whenever the shift's samples have doubled, and after so many more."""


class _Options(Options):
    run_length: Number = Field(ge=100)
    spacing: PositiveInt
    auto_heal: bool
    seed: int
    healing: dict[str, Any]
    """The arguments that a repair shares with `heal`."""


class Monitor:
    """Call it as you would call the model. Threads may share it, and its memory is bounded.

    Args:
        model: A plain or a healed model of pictures, signals or tables. It is shared, and left
            unchanged.
        clean_data: At least 100 samples that the model wasn't trained on, in any form that `heal`
            takes. Up to 2,000 are used. With labels, accuracy can be estimated. A path or a data
            set's name stands for its test part, or for all of it if it has no parts.
        run_length: The least mean number of clean samples before a false alarm.
        spacing: Watch one sample in so many. For video and other streams whose neighbours are
            alike, give the number after which a sample is a new one.
        auto_heal: Fit a repair under an alarm, answer through it, and remove it when the shift
            ends.
        causes: Further faults to try, as `{"what has happened": inverse}`, where the inverse is a
            function of a batch, or as a list of `cause` plugins.
        columns: The names of a table's columns, unless `clean_data` is a data frame.
        sites: `"input"` and submodules' names, to watch and to repair. The default watches the
            input and five layers.
        task: As in `heal`.
        max_drop: The most accuracy that a repair may cost on clean inputs. The default is 0.01.
        batch_size: The most samples in one of the monitor's own passes.
        seed: Decides all that is random in measuring the clean data and in a repair.
    """

    def __init__(
        self,
        model: nn.Module,
        clean_data: Any,
        *,
        run_length: float = 1_000_000,
        spacing: int = 1,
        auto_heal: bool = False,
        causes: Mapping[str, Callable[[Tensor], Tensor]] | Sequence[Spec] | None = None,
        columns: Sequence[str] | None = None,
        sites: Sequence[str] | None = None,
        task: Spec | Sequence[Spec] | None = None,
        max_drop: float | None = None,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        named = task and describe("task", build("task", task_spec(task)))
        healing = {"sites": sites, "task": named, "max_drop": max_drop}
        given = {"run_length": run_length, "spacing": spacing, "auto_heal": auto_heal, "seed": seed}
        options = parse(_Options, {**given, "healing": {**healing, "batch_size": batch_size}})
        self._set_up(model, clean_data, options, causes)
        if self._clean is None:
            raise InputError("a monitor needs clean data, to know what the inputs should be like")
        names = column_names(clean_data) if columns is None else list(columns)
        self._stream = Stream(calibrated(self._clean, names), options.run_length, options.spacing)
        self._check_causes()

    def _set_up(self, model: nn.Module, clean_data: Any, options: _Options, causes: Any) -> None:
        if not isinstance(model, nn.Module) or outside_of(model):
            raise InputError(
                f"a monitor takes a torch.nn.Module, not {described(model)}: it reads the model's "
                "own layers"
            )
        self.model, self._options, self._causes = runnable(model), options, read_causes(causes)
        self._clean: ModelFitting | None = None
        if clean_data is not None:
            settings = settings_of(
                healer_for(self.model), {**options.healing, "method": "alignment"}
            )
            self._clean = read_clean(self.model, clean_data, settings, options.seed)
        plain = self.model.model if isinstance(self.model, Healed) else self.model
        self._keywords = [parameter.name for parameter in positional_parameters(plain)]
        self._lock, self._repair = RLock(), AutoRepair(0)
        self._diagnosed = -1, 0, _TOO_EARLY
        """The shift's onset, its number of samples at the time, and what they showed."""

    def _check_causes(self) -> None:
        if not self._causes:
            return
        clean = self._stream.calibration.clean
        if clean.inputs is None:
            raise InputError("causes are for a model whose one input is watched")
        if self._clean is None:
            return
        for cause in self._causes:  # so that a faulty one fails now
            undo = partial(cause.undone_at, clean.observer.sites[0])
            clean.observer.at_inputs(
                self._bind(self._clean.data.example[:2]).with_first_state(undo)
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output, or the repaired one if `auto_heal` has a repair in place."""
        return self.with_positions(*args, **kwargs)[0]

    def with_positions(self, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
        """Return the output, and each sample's position in the stream, which `add_labels` takes."""
        observer, healed = self._stream.calibration.clean.observer, self._repair.healed
        inputs = self._copy_of(args, kwargs)
        if not len(inputs):
            return self.model(*args, **kwargs), torch.zeros(0, dtype=torch.long)
        with in_eval_mode_for_a_pass(self.model):
            if healed is None:
                output, seen = observer.observed(bind(self.model, observer.sites, args, kwargs))
            else:  # the evidence always comes from the model without the repair
                with torch.no_grad():
                    features = observer.to_last_site(self._bind(inputs))
                output = healed(*args, **kwargs)
                seen = Observation(features, observer.answers_in(output))
        with self._lock:
            positions = self._stream.add(inputs, seen)
        if self._options.auto_heal:
            self._keep_repaired()
        return output, positions

    def status(self) -> Status:
        """Return the state of the stream. It may be read after every batch.

        Under a new alarm it looks for the cause, which takes some passes over the latest inputs.
        """
        while True:
            since, found = self._diagnosis()
            with self._lock:
                if since == self._stream.since:  # unless another thread has ended that period
                    return self._status(found)

    def _status(self, found: Diagnosis | None) -> Status:
        stream = self._stream
        mix_changed = stream.mix is not None and stream.mix.is_on
        if stream.damage.is_on:
            mix_changed = stream.mix_had_changed
        cause, fault = CLASS_MIX if mix_changed else None, None
        if found is not None:
            cause, fault = found.description, found.fault
        accuracy, note = stream.accuracy(), stream.calibration.why_no_estimate
        return Status(
            alarm=stream.damage.is_on,
            accuracy=accuracy,
            cause=cause,
            fault=fault,
            since=stream.since if stream.damage.is_on else None,
            class_mix_changed=mix_changed,
            evidence=stream.evidence,
            repairing=self._repair.healed is not None,
            samples=stream.seen,
            note=None if accuracy else note or _FEW_FOR_ACCURACY,
        )

    def add_labels(self, positions: Any, labels: Any) -> int:
        """Give the true classes of earlier samples, which tightens the estimate of accuracy.

        Label a random part of the stream, and not only the errors that someone reported.

        Args:
            positions: The samples' positions in the stream, which count from 0.
            labels: Their class numbers.

        Returns:
            How many count. Those from before the latest change or repair, or from before the
            latest 100,000 samples, say nothing of the present accuracy.
        """
        clean = self._stream.calibration.clean
        if not clean.observer.classifies:
            raise InputError("late labels are for a model that gives one class for each sample")
        positions, labels = _whole_numbers("positions", positions), _whole_numbers("labels", labels)
        if len(positions) != len(labels):
            raise InputError(f"there are {len(positions)} positions but {len(labels)} labels")
        classes = len(clean.profile.group_of)
        with self._lock:
            for name, values, end in (
                ("positions", positions, self._stream.seen),
                ("labels", labels, classes),
            ):
                if ((values < 0) | (values >= end)).any():
                    raise InputError(f"{name} must be from 0 to {end - 1}")
            self._stream.catch_up()
            return self._stream.add_labels(positions, labels)

    def heal(self) -> Healed:
        """Return the model with a repair of the present shift. The monitor itself doesn't change.

        A named fault is undone for every input, until you fix the pipeline. Any other repair acts
        only on samples that resemble the shifted ones. Without an alarm, or without evidence of a
        gain, the result answers as the model does, and a warning says so.
        """
        if self._clean is None:
            raise InputError("a repair is checked on clean data: give that to Monitor.load")
        found = self._diagnosis(anew=True)[1]
        with self._lock:
            recent = self._stream.inputs() if found is not None else []
        if found is not None and found.has_gaps:
            warnings.warn(f"{found.description}, which only the pipeline can fix", stacklevel=1)
            found, recent = None, []
        with in_eval_mode_for_a_pass(self.model):  # which other threads' passes count on
            return repaired(self._clean, recent, None if found is None else found.cause)

    @property
    def events(self) -> list[Event]:
        """The latest 200 alarms, changes and repairs, each with its position and description."""
        with self._lock:
            self._stream.catch_up()
            return list(self._stream.events)

    def report(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a page with a timeline of the evidence, the accuracy, the alarms and repairs."""
        page.write(Path(path).expanduser(), self.status(), self.events, self.plot(), overwrite)

    def plot(self) -> Figure:
        """Return that timeline as a Matplotlib figure."""
        status, estimator = self.status(), self._stream.calibration.estimator
        with self._lock:
            points = [
                *self._stream.timeline,
                Point(status.samples, status.evidence, status.accuracy),
            ]
        return page.timeline(points, self.events, None if estimator is None else estimator.accuracy)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the monitor's state, with any repair that is in place. It holds no sample."""
        with self._lock:
            self._stream.catch_up()
            onset, _, found = self._diagnosed
            present = found if onset == self._stream.since else None
            state = files.State(self._stream, self._options.model_dump(), self._repair, present)
            record = files.to_record(state, self.model)
        record.save(path, files.NOTE)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        model: nn.Module,
        clean_data: Any = None,
        *,
        causes: Any = None,
    ) -> "Monitor":
        """Resume a saved monitor, on the model that it was made for.

        `heal` and `auto_heal` need the `clean_data` again. So that no code is stored, the `causes`
        are given again too.
        """
        monitor = cls.__new__(cls)
        state = files.read(Path(path).expanduser(), runnable(model))
        options = parse(_Options, state.options)
        if options.auto_heal and clean_data is None:
            raise InputError("this monitor heals by itself, and so needs the clean data again")
        monitor._set_up(model, clean_data, options, causes)
        monitor._stream, monitor._repair = state.stream, state.repair
        if state.diagnosis is not None:
            monitor._diagnosed = state.stream.since, 0, state.diagnosis
        monitor._check_causes()
        return monitor

    def _bind(self, inputs: AnyTensors) -> Rollout:
        device, dtype = placement(self.model)
        args, kwargs = as_arguments(inputs.to(device, dtype or inputs.dtype, copy=True))
        return bind(self.model, self._stream.calibration.clean.observer.sites, args, kwargs)

    def _copy_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> AnyTensors:
        """Return the tensors among the model's arguments, by position or name as the clean data."""
        given: dict[Key, Any] = dict([*enumerate(args), *kwargs.items()])
        parts = {key: part for key, part in given.items() if isinstance(part, Tensor) and part.ndim}
        if not parts:
            raise InputError("a monitor is called as its model is, with a batch of tensors")
        with torch.inference_mode(False):
            parts = {key: part.detach().to("cpu", copy=True) for key, part in parts.items()}
        if len(parts) == 1:
            only = next(iter(parts.values()))
            return only if only.is_floating_point() else only.float()
        if self._stream.calibration.by_name:
            names = dict(enumerate(self._keywords))
            return Tensors({names.get(key, key): part for key, part in parts.items()})  # type: ignore[arg-type]
        places = {name: place for place, name in enumerate(self._keywords)}
        by_place = {places.get(key, key): part for key, part in parts.items()}  # type: ignore[arg-type]
        return Tensors(dict(sorted(by_place.items(), key=str)))

    def _diagnosis(self, anew: bool = False) -> tuple[int, Diagnosis | None]:
        """Return where the present period began and, under an alarm, its cause."""
        stream = self._stream
        with self._lock:
            stream.catch_up()
            since, count = stream.since, stream.watched_in_period()
            if not stream.damage.is_on:
                return since, None
            onset, then, found = (
                self._diagnosed if self._diagnosed[0] == since else (since, 0, _TOO_EARLY)
            )
            due = min(2 * then, MOST_SAMPLES) if then < MOST_SAMPLES else then + _DIAGNOSED_AGAIN
            is_due = count >= due or (then < MOST_SAMPLES and count > then and anew)
            # The first samples of a period may still belong to the one before it.
            batches = (
                _latest(stream.inputs(), min(MOST_SAMPLES, count - count // 10)) if is_due else []
            )
            if sum(map(len, batches)) < FEWEST_SAMPLES:
                return since, found
            self._diagnosed = onset, count, found  # so that other threads don't do the same
        size = self._options.healing["batch_size"] or batch_size_for(batches[0])
        batches = [part for batch in batches for part in batch.split(size)]
        device = placement(self.model)[0]
        with torch.no_grad(), in_eval_mode_for_a_pass(self.model), without_autocast(device):
            found = diagnosis(stream.calibration.clean, self._bind, batches, self._causes)
        with self._lock:
            if stream.since == since:
                self._diagnosed = since, count, found
                stream.explain(found)
        return since, found

    def _keep_repaired(self) -> None:
        """Remove a repair whose shift has ended, and fit one if it is time, outside the lock."""
        stream = self._stream
        with self._lock:
            if self._repair.since != stream.since:
                if self._repair.healed is not None:
                    stream.note_repair("repair removed", "its shift has ended")
                self._repair = AutoRepair(stream.since)
            repair, count = self._repair, stream.watched_in_period()
            if not stream.damage.is_on or repair.is_fitting or count < repair.next_try:
                return
            repair.is_fitting = True
        healed = None
        try:
            healed = self.heal()
        except (InputError, RuntimeError, MemoryError) as error:  # serving must go on
            warnings.warn(f"the monitor could fit no repair: {error}", stacklevel=1)
        finally:
            with self._lock:
                figures = {} if healed is None or healed is self.model else healed.summary()
                if figures.get("aligned") and repair.since == stream.since:
                    repair.healed = healed
                    stream.note_repair("repair", _repair_in_words(figures))
                repair.is_fitting = False
                repair.tried(count)


def _repair_in_words(figures: Mapping[str, Any]) -> str:
    if figures["cause"]:
        return "the fault is undone for every input"
    steps = ", ".join([*figures["shift_corrections"], "the clean statistics"])
    return f"{figures['aligned']:.0%} of the shifted inputs get {steps}"


def _latest(batches: Sequence[Any], count: int) -> list[Any]:
    latest = []
    for batch in reversed(batches):
        if count > 0:
            latest.append(batch[-count:])
            count -= len(batch)
    return latest[::-1]


def _whole_numbers(name: str, given: Any) -> Tensor:
    try:
        values = torch.as_tensor(given if isinstance(given, Tensor) else np.array(given)).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be whole numbers") from None
    if values.is_floating_point() and (values % 1 != 0).any():
        raise InputError(f"{name} must be whole numbers")
    return values.flatten().long()
