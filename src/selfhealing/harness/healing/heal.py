"""`heal`: read the user's data, choose a method of healing, and let it fit a controller."""

from collections.abc import Mapping, Sequence
from os import PathLike
from time import perf_counter
from typing import Any

from torch import nn

from selfhealing._internal.models.outside import described, outside_of
from selfhealing._internal.models.prepared import runnable
from selfhealing._internal.progress.display import announce
from selfhealing._internal.registry.lookup import Spec, name_of
from selfhealing._internal.torch.precision import without_autocast
from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.method import Method
from selfhealing.api.options import parse
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.healing.choice import check_takes
from selfhealing.harness.healing.embeddings import Reused
from selfhealing.harness.healing.fitting import ModelFitting
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer, healer_for
from selfhealing.harness.healing.presets import with_preset
from selfhealing.harness.inputs.table_threats import UNIT, for_frame
from selfhealing.harness.inputs.threats import named_threat
from selfhealing.harness.training.checkpoints import checkpointing

_TIMED_SAMPLES = 32
"""A pass is timed on a batch of this size, which is that of most training steps."""
_FEWEST_TIMED_PASSES = 2000
"""A fit of less work than this is over too soon to be worth timing."""


def heal(
    model: nn.Module,
    data: Any,
    *,
    method: Spec | None = None,
    shifted: Any = None,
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
    task: Spec | None = None,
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

    Args:
        model: Any module. It is shared with the result and left unchanged.
        data: A pair of tensors or arrays, a Dataset or a DataLoader; for a language model, also
            (texts, labels). Without labels, the model's own predictions stand in for them.
            A path or a data set's name stands for its training part.
        method: The method of healing, such as a plugin of your own. The default is the one that the
            other arguments ask for: `feedback`, `threat`, `smoothing` or `subspace`.
        shifted: Unlabelled inputs from where the model will run, which feedback adapts to as well.
        disturbances: What feedback learns from: corruptions by name or table, or functions of a
            batch. The default, `"disturbances"`, is a random mixture that suits the input's shape.
        sites: `"input"` and submodules' names. By default feedback acts on the input and the first
            normalisations, subspaces on the top-level blocks, and a threat's on every layer.
        embedding: The model of states that is fitted at each site. Naming it or a controller, with
            no threat, gives the dissertation's method, whose defaults are `pca` and `riccati`.
            The default is `residual` with a threat, and `tucker` on texts.
        controller: The rule that sets the control. The default is `feedback`; `learned` with a
            threat; `pid` on texts.
        preset: `"paper-pmp"` or `"paper-pid"`: the dissertation's embedding and controller.
        norm: With `eps`, the threat's norm, as in `evaluate`. The default is `"linf"`.
        eps: The budget of an attacker to fit against, in the data's own units.
        threat: In place of `norm` and `eps`: any threat, a corruption or a list of those, to
            fit against through the closed loop. Without one, the embeddings see clean data only.
        trainer: How to train the controller. Options alone, such as `{"epochs": 5}`, change
            the default trainer's.
        minutes: The time budget for training, by the clock. Without one, the
            trainer runs its epochs, and the same seed gives the same controller.
        smoothing: `{"sigma": ...}` fits on Gaussian noise and gives a classifier that votes over
            it, whose robustness `evaluate` and its own `certify` can prove.
        bounds: The range of valid input values. Without a threat or smoothing, the default
            gives way to the data's own range.
        max_drop: The most clean accuracy (0 to 1) that healing may cost, with 95% confidence
            on held-out training data. The default is 0.01 for feedback, 0.15 against a threat to
            tensors, and else 0.02. If you fix the embedding's size or the smoothing, their cost is
            only stated unless you give it.
        task: What the labels and the outputs mean: `classes`, `several-labels`, `amounts`, `masks`
            or a plugin of your own. It is needed only where they don't show that.
        tolerance: For a regressor, the largest error that counts as right in that accuracy.
            The default is the error that the model stays within on nine samples in ten.
        ignore_index: For a segmenter, the value of pixels that don't count, if not 255.
        batch_size: The most samples in one pass of the model, in training too. A DataLoader's own
            batches are read as they are.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        tune: For texts, choose the ranks and gains on held-out training data.
        checkpoint: A folder in which fitting saves its state, so that the same call resumes.
        seed: Decides which samples are held out, and all that is random in fitting.
    """
    threat = named_threat(norm, eps, threat)
    _check_can_be_healed(model)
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
        "sites": [sites] if isinstance(sites, str) else sites,
        "embedding": embedding,
        "controller": controller,
        "disturbances": disturbances,
        "threat": threat,
        "trainer": trainer,
        "minutes": minutes,
        "smoothing": smoothing,
        "tune": tune,
        "task": task,
        "max_drop": max_drop,
        "batch_size": batch_size,
    }
    settings = parse(HealSettings, healer.completed(with_preset(arguments)))
    with checkpointing(checkpoint, model, settings, options.get("bounds")):
        return fit_controller(healer, model, data, settings, seed, shifted=shifted)


def fit_controller(
    healer: Healer,
    model: nn.Module,
    data: Any,
    settings: HealSettings,
    seed: int,
    reused: Reused | None = None,
    shifted: Any = None,
) -> Healed:
    """Heal `model` with settings that are complete, as an experiment's are."""
    method: Method = settings.method
    healer.check(settings)
    if shifted is not None:
        check_takes(method, "shifted", healer.name)
    with frozen(model, seed), without_autocast(placement(model)[0]):
        healer, read = _read(healer, model, data, shifted, settings)
        fitting = ModelFitting(healer, model, read, settings, seed, reused)
        with seeded(seed):
            sites = method.sites(fitting)
        _announce_time(fitting, method.cost(fitting, sites))
        healed = method.fit(fitting, sites)
    if not isinstance(healed, Healed):
        raise InputError(f"the method {name_of('method', method)} must return a closed loop")
    healed.law.requires_grad_(False)
    return healed


def _check_can_be_healed(model: Any) -> None:
    if not isinstance(model, nn.Module) or outside_of(model):
        raise InputError(
            f"heal takes a torch.nn.Module, not {described(model)}: a controller needs the "
            "model's own layers"
        )
    if isinstance(model, Healed):
        raise InputError("this model is healed already: heal its `model`")


def _read(
    healer: Healer, model: nn.Module, given: Any, shifted: Any, settings: HealSettings
) -> tuple[Healer, FittingData]:
    """Read as much of the data as the method keeps, and find its task."""
    healer, data = healer.for_task(model, healer.read(given, model, settings), settings)
    most = settings.method.most_samples(data.example)
    if most is not None:
        data = data.thinned(most)
    healer.check_data(model, data, settings)
    if shifted is not None:
        data.shifted = healer.read_shifted(shifted, model, data.example, most)
    return healer, data


def _announce_time(fitting: ModelFitting, passes: float | None) -> None:
    """Tell the user how long the fit will take, from the time of one pass of the model."""
    if passes is None or passes < _FEWEST_TIMED_PASSES:
        return
    settings = fitting.settings
    batch = fitting.data.example[: min(_TIMED_SAMPLES, settings.batch_size or _TIMED_SAMPLES)]
    with seeded(fitting.seed):
        scorer = fitting.healer.scorer(fitting.model, batch)
        start = perf_counter()
        scorer(batch).cpu()  # copying waits for the device
        seconds = passes * (perf_counter() - start) / len(batch)
    if settings.minutes:
        seconds = min(seconds, 60 * settings.minutes)
    announce(f"Healing by the method {name_of('method', settings.method)}", seconds)
