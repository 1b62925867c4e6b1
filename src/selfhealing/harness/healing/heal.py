"""`heal`: read the user's data, choose a method of healing, and let it fit a controller."""

import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from time import monotonic
from typing import Any

from torch import nn

from selfhealing._internal.models.outside import described, outside_of
from selfhealing._internal.models.prepared import runnable
from selfhealing._internal.registry.lookup import Spec, build, name_of
from selfhealing._internal.torch.precision import without_autocast
from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.method import Method
from selfhealing.api.options import parse
from selfhealing.api.reference import StoredReference
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.healing.apparent_task import task_spec
from selfhealing.harness.healing.choice import check_takes
from selfhealing.harness.healing.embeddings import Reused
from selfhealing.harness.healing.fitting import ModelFitting
from selfhealing.harness.healing.forecast import announce
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer, healer_for
from selfhealing.harness.healing.interruption import Interruption
from selfhealing.harness.healing.presets import with_preset
from selfhealing.harness.healing.reference import read_reference
from selfhealing.harness.inputs.table_threats import UNIT, for_frame
from selfhealing.harness.inputs.threats import named_threat
from selfhealing.harness.training.checkpoints import checkpointing

_READING_SHARE = 0.3
"""With `minutes`, reading the data may take this share of the time."""
_LATE, _UNNOTICED_SECONDS = 1.2, 10
"""The user is told if the call takes this many times `minutes`, and as many seconds more."""


def heal(
    model: nn.Module,
    data: Any,
    *,
    method: Spec | None = None,
    shifted: Any = None,
    reference: nn.Module | str | PathLike[str] | None = None,
    budget: float | None = None,
    disturbances: Any = None,
    sites: Sequence[str] | None = None,
    embedding: Spec | None = None,
    controller: Spec | None = None,
    preset: str | None = None,
    norm: str | None = None,
    eps: Any = None,
    threat: Spec | None = None,
    trainer: Spec | None = None,
    minutes: float | None = None,
    smoothing: Mapping[str, float] | None = None,
    bounds: Bounds = UNIT,
    max_drop: float | None = None,
    task: Spec | Sequence[Spec] | None = None,
    tolerance: float | None = None,
    ignore_index: int | None = None,
    batch_size: int | None = None,
    tokenizer: Any = None,
    tune: bool | Mapping[str, Any] = False,
    checkpoint: str | PathLike[str] | None = None,
    seed: int = 0,
) -> Healed:
    """Return `model` under closed-loop control, fitted on clean training `data`.

    With no other argument, it learns feedback against damage that nobody named, such as noise,
    blur or a new camera. That is no defence against an attacker: for one, give `eps` or a `threat`.
    For a model whose weights are rounded, pruned or aged, give the healthy one as `reference`.

    Args:
        model: Any module. It is shared with the result and left unchanged.
        data: A pair of tensors or arrays, a Dataset or a DataLoader; for a language model, also
            (texts, labels). Without labels, the model's own outputs stand in for them. Samples of
            different sizes come as a list or a Dataset, and several inputs as a tuple or a mapping.
            A path or a data set's name stands for its training part.
        method: The method of healing, such as a plugin of your own. The default is the one that the
            other arguments ask for: `feedback`, `reference`, `threat`, `smoothing` or `subspace`.
            On texts with no other argument it is `text-slips`.
        shifted: Unlabelled inputs from where the model will run, which feedback adapts to as well.
        reference: The healthy original of a faulty `model`, or the path of a file from
            `save_reference`. The model's states are steered back to the original's.
        budget: With a reference, the most that the control may take, as a share of the model's
            bytes once its weights are packed. The default is 0.05. A small model gets
            32 KiB, up to a share of 0.3.
        disturbances: What feedback learns from: corruptions by name or table, or functions of a
            batch. The default, `"disturbances"`, is a random mixture that suits the input's shape.
        sites: `"input"` and submodules' names. By default feedback acts on the input and the first
            normalisations, or on a large picture alone. Subspaces act on the top-level blocks, and
            a threat's controller on every layer.
        embedding: The model of states that is fitted at each site. Naming it or a controller, with
            no threat, gives the dissertation's method, whose defaults are `pca` and `riccati`.
            The default is `residual` with a threat, and `tucker` for subspaces of texts.
        controller: The rule that sets the control. The default is `feedback`; `learned` with a
            threat; `pid` for subspaces of texts.
        preset: `"paper-pmp"` or `"paper-pid"`: the dissertation's embedding and controller.
        norm: With `eps`, the threat's norm, as in `evaluate`. The default is `"linf"`.
        eps: The budget of an attacker to fit against, in the data's own units.
        threat: In place of `norm` and `eps`: any threat, a corruption or a list of those, to
            fit against through the closed loop. Without one, the embeddings see clean data only.
        trainer: How to train the controller. Options alone, such as `{"epochs": 5}`, change
            the default trainer's.
        minutes: The time budget for the whole call, by the clock. Without one, the trainer runs
            its epochs, and the same seed gives the same controller. With or without it, Ctrl-C
            ends the training, and what was learned is checked and returned.
        smoothing: `{"sigma": ...}` fits on Gaussian noise and gives a classifier that votes over
            it, whose robustness `evaluate` and its own `certify` can prove.
        bounds: The range of valid input values. Without a threat or smoothing, the default
            gives way to the data's own range.
        max_drop: The most clean accuracy (0 to 1) that healing may cost, with 95% confidence
            on held-out training data. The default is 0.01 for feedback, 0.15 against a threat to
            tensors, and else 0.02. If you fix the embedding's size or the smoothing, their cost is
            only stated unless you give it.
        task: What the labels and the outputs mean: `classes`, `several-labels`, `amounts`, `masks`,
            `embedding` or a plugin of your own; for several outputs, a tuple or a mapping of these.
            It is needed only where the model and the data don't show that.
        tolerance: For a regressor, the largest error that counts as right in that accuracy.
            Without it, feedback keeps the mean absolute error, and other methods take the error
            that the model stays within on nine samples in ten.
        ignore_index: For a segmenter, the value of pixels that don't count, if not 255.
        batch_size: The most samples in one pass of the model, in training too. A DataLoader's own
            batches are read as they are.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        tune: For texts, choose the ranks and gains on held-out training data.
        checkpoint: A folder in which fitting saves its state, so that the same call resumes.
        seed: Decides which samples are held out, and all that is random in fitting.
    """
    started = monotonic()
    threat = named_threat(norm, eps, threat)
    check_can_be_healed(model)
    model = runnable(model)
    threat, bounds = for_frame(threat, bounds, data)
    options = {"tokenizer": tokenizer, "tolerance": tolerance, "ignore_index": ignore_index}
    options = {key: value for key, value in options.items() if value is not None}
    if bounds is not UNIT:
        options["bounds"] = bounds
    healer = healer_for(model, options)
    arguments = {
        "method": method,
        "preset": preset,
        "reference": reference,
        "budget": budget,
        "sites": sites,
        "embedding": embedding,
        "controller": controller,
        "disturbances": disturbances,
        "threat": threat,
        "trainer": trainer,
        "minutes": minutes,
        "smoothing": smoothing,
        "tune": tune,
        "task": task_spec(task),
        "max_drop": max_drop,
        "batch_size": batch_size,
    }
    settings = settings_of(healer, arguments)
    if checkpoint is not None and not settings.method.resumes:
        name = name_of("method", settings.method)
        raise InputError(f"checkpoint doesn't apply to the method {name}, which trains nothing")
    checkpoints = checkpointing(checkpoint, model, settings, options.get("bounds"))
    with checkpoints, Interruption() as interruption:
        return fit_controller(
            healer, model, data, settings, seed, None, shifted, interruption, started, reference
        )


def settings_of(healer: Healer, arguments: Mapping[str, Any]) -> HealSettings:
    """Return the checked settings that arguments of `heal` come to, with the method's defaults."""
    given = with_preset(arguments)
    if isinstance(given.get("sites"), str):
        given["sites"] = [given["sites"]]
    completed = healer.completed(given)
    completed.pop("reference", None)  # which is handed over with the data
    return parse(HealSettings, completed)


def fit_controller(
    healer: Healer,
    model: nn.Module,
    data: Any,
    settings: HealSettings,
    seed: int,
    reused: Reused | None = None,
    shifted: Any = None,
    interruption: Interruption | None = None,
    started: float | None = None,
    reference: Any = None,
) -> Healed:
    """Heal `model` with settings that are complete, as an experiment's are."""
    started = started or monotonic()
    method: Method = settings.method
    healer.check(settings)
    if shifted is not None:
        check_takes(method, "shifted", healer.name)
    reference = read_reference(reference)
    # A faulty model's outputs may be too wrong to show what they mean.
    if isinstance(reference, StoredReference) and reference.task and not settings.task:
        settings = settings.model_copy(update={"task": build("task", reference.task)})
    healthy = reference if isinstance(reference, nn.Module) else model
    with frozen(healthy, seed), frozen(model, seed), without_autocast(placement(model)[0]):
        healer, read = read_data(healer, healthy, data, settings, started)
        fitting = ModelFitting(
            healer, model, read, settings, seed, reused, started, interruption, reference
        )
        if shifted is not None:
            most = method.most_samples(read.example)
            read.shifted = healer.read_shifted(shifted, model, read.example, most)
        with seeded(seed):
            sites = method.sites(fitting)
        announce(fitting, sites)
        healer.check_data(healthy, read, settings)
        healed = method.fit(fitting, sites)
    if not isinstance(healed, Healed):
        raise InputError(f"the method {name_of('method', method)} must return a closed loop")
    healed.law.requires_grad_(False)
    _warn_if_late(settings.minutes, started)
    return healed


def check_can_be_healed(model: Any) -> None:
    if not isinstance(model, nn.Module) or outside_of(model):
        raise InputError(
            f"heal takes a torch.nn.Module, not {described(model)}: a controller needs the "
            "model's own layers"
        )
    if isinstance(model, Healed):
        raise InputError("this model is healed already: heal its `model`")


def read_data(
    healer: Healer, model: nn.Module, given: Any, settings: HealSettings, started: float
) -> tuple[Healer, FittingData]:
    """Find the data's task, and limit the data to as much as the method keeps."""

    if isinstance(given, FittingData):  # which a monitor has read already
        return healer, given

    def must_stop() -> bool:
        seconds = monotonic() - started
        if settings.minutes is None or seconds < max(_READING_SHARE * 60 * settings.minutes, 1):
            return False
        warnings.warn("minutes leaves time to read only a part of the data", stacklevel=1)
        return True

    healer, data = healer.for_task(model, healer.read(given, model, settings), settings)
    most = settings.method.most_samples(data.example)
    return healer, data if most is None else data.thinned(most, must_stop)


def _warn_if_late(minutes: float | None, started: float) -> None:
    seconds = monotonic() - started
    if minutes and seconds > max(_LATE * 60 * minutes, 60 * minutes + _UNNOTICED_SECONDS):
        warnings.warn(
            f"healing took {seconds:.0f} s, which is more than minutes={minutes:g}: the steps "
            "beside training, such as the clean check, can't be made shorter",
            stacklevel=1,
        )
