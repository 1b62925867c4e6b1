"""`heal`: fit embeddings to a model's clean states, and close the loop."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from os import PathLike
from typing import Any

from torch import Tensor, nn

from selfhealing._models.prepared import runnable
from selfhealing._registry.lookup import Spec, describe
from selfhealing._torch.precision import without_autocast
from selfhealing._torch.state import seeded
from selfhealing.api.control import Adapts, ModelSummary, Site, System
from selfhealing.api.errors import InputError
from selfhealing.api.options import Options, parse
from selfhealing.api.scores import placement
from selfhealing.api.threat import Bounds, Threat
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.healing.clean import CleanFit
from selfhealing.harness.healing.healed import Healed, Recipe
from selfhealing.harness.healing.learning import fit_to_threat, training_data
from selfhealing.harness.healing.loop import bind
from selfhealing.harness.healing.settings import Healing
from selfhealing.harness.healing.sites import find_sites, layer_sites
from selfhealing.harness.healing.smoothed import Smoothed
from selfhealing.harness.healing.text_fit import fit_text
from selfhealing.harness.healing.text_settings import TextHealing
from selfhealing.harness.inputs.batches import Batch, batch_size_for, batches
from selfhealing.harness.inputs.published import read_for
from selfhealing.harness.inputs.table_threats import UNIT, for_frame
from selfhealing.harness.inputs.texts import reads_text
from selfhealing.harness.inputs.threats import BoundsField, members, threat_settings, without_target
from selfhealing.harness.training.checkpoints import checkpointing

_DEEP_LAYERS = 8
"""With this many layers before the head, there are enough activations between linear controls."""
_SCALE_SAMPLES = 256
"""A controller that is then trained needs only the states' rough scale, which this many give."""


class _Bounded(Options):
    bounds: BoundsField


def heal(
    model: nn.Module,
    data: Any,
    *,
    sites: Sequence[str] | None = None,
    embedding: Spec | None = None,
    controller: Spec | None = None,
    preset: str | None = None,
    threat: Spec | None = None,
    trainer: Spec | None = None,
    minutes: float | None = None,
    smoothing: Mapping[str, float] | None = None,
    bounds: Bounds = UNIT,
    max_drop: float = 0.02,
    batch_size: int = 128,
    tokenizer: Any = None,
    tune: bool | Mapping[str, Any] = False,
    checkpoint: str | PathLike[str] | None = None,
    seed: int = 0,
) -> Healed:
    """Return `model` under closed-loop control, fitted on clean training `data`.

    Args:
        model: Any module. It is shared with the result and left unchanged.
        data: A pair of tensors or arrays, a Dataset or a DataLoader; for a language model, also
            (texts, labels). Without labels, the model's own predictions stand in for them.
            A path or a data set's name stands for its training part.
        sites: `"input"` and submodules' names. The default is the input and top-level blocks,
            less those that don't pay for themselves; with a threat, a deep model's every layer.
        embedding: The model of states that is fitted at each site. The default is `pca`;
            `residual` with a threat; `tucker` on texts.
        controller: The rule that steers states towards their embedding. The default is
            `riccati`; `learned` with a threat; `pid` on texts.
        preset: `"paper-pmp"` or `"paper-pid"`: the dissertation's embedding and controller.
        threat: `{"norm": ..., "eps": ...}`, another threat, a corruption or a list of those, to
            fit against through the closed loop. Without one, the embeddings see clean data only.
        trainer: How to fit against the threat. Options alone, such as `{"epochs": 5}`, change
            the default trainer's.
        minutes: The time budget for fitting against the threat, by the clock. Without one, the
            trainer runs its epochs, and the same seed gives the same controller.
        smoothing: `{"sigma": ...}` fits on Gaussian noise and gives a classifier that votes over
            it, whose robustness `evaluate` and its own `certify` can prove.
        bounds: The range of valid input values. It matters with a threat or smoothing.
        max_drop: Where the embedding's options leave its rank open, the most clean accuracy
            (0 to 1) that the choice may cost, judged on held-out training data. On texts with a
            threat, it is the most that the defence may lose on held-out texts, as measured.
        batch_size: Samples per pass, unless `data` is a DataLoader.
        tokenizer: A language model's tokenizer. The default is the one published with it.
        tune: For texts, choose the ranks and gains on held-out training data.
        checkpoint: A folder in which fitting saves its state, so that the same call resumes.
        seed: Decides which samples are held out, and all that is random in fitting.
    """
    given = {
        "sites": [sites] if isinstance(sites, str) else sites,
        "embedding": embedding,
        "controller": controller,
        "preset": preset,
        "max_drop": max_drop,
    }
    aim = {"threat": threat, "trainer": trainer, "minutes": minutes, "smoothing": smoothing}
    if tokenizer is not None or reads_text(model):
        own = {key: value for key, value in aim.items() if value is not None}
        for_texts = parse(TextHealing, {**given, **own, "tune": tune})
        with checkpointing(checkpoint, model, for_texts):
            return fit_text(model, data, tokenizer, for_texts, seed)
    if tune:
        raise InputError("tune is for texts: for other inputs, give a threat to fit against")
    aim["threat"], bounds = for_frame(threat, bounds, data)
    how = parse(Healing, {**given, **aim, "batch_size": batch_size})
    model = runnable(model)
    if isinstance(data, str | PathLike):
        data = read_for(model, data).train
    with checkpointing(checkpoint, model, how, bounds):
        return fit_controller(model, data, how, parse(_Bounded, {"bounds": bounds}).bounds, seed)


def fit_controller(model: nn.Module, data: Any, how: Healing, bounds: Bounds, seed: int) -> Healed:
    """`heal`, from settings that are already checked."""
    stream = partial(batches, data, model, how.batch_size)
    with frozen(model, seed), without_autocast(placement(model)[0]):
        passing = stream()
        first = next(passing)
        for threat in map(without_target, members(how.threat)):
            if isinstance(threat, Threat):
                threat.around(first[0], bounds)  # which refuses what doesn't apply, before any work
        with seeded(seed):
            sites, how = _for_model(model, first[0], how)
        gathered, dtype = (
            cache(lambda: training_data(data, stream(), model, bounds)),
            placement(model)[1],
        )

        def system_at(chosen: Sequence[Site]) -> System:
            return System(
                chosen,
                lambda x: bind(model, chosen, [x.to(dtype or x.dtype, copy=True)], {}),
                stream,
                gathered,
            )

        recipe = Recipe(
            describe("embedding", how.embedding),
            describe("controller", how.controller),
            weights_digest(model),
            list(first[0].shape[1:]),
            threat=threat_settings(how.threat) if how.threat else None,
            bounds=bounds,
            smoothing=how.smoothing.model_dump() if how.smoothing else None,
        )
        clean: Iterable[Batch] = chain([first], passing)
        if how.threat and (_at_every_layer(how) or (how.minutes and how.embedding.sized)):
            few = gathered().train.split(_SCALE_SAMPLES, seed)[0]
            clean = batches(few, model, min(how.batch_size, batch_size_for(first[0])))
        healed = CleanFit(model, system_at, sites, how, recipe).fit(clean)
        recipe = healed.recipe
        if how.threat is not None and how.trainer is not None:
            report = fit_to_threat(healed, gathered(), how.threat, how.trainer)
            recipe = replace(recipe, tuning={**recipe.tuning, **report})
        law = healed.law.requires_grad_(False)
        return (Smoothed if how.smoothing else Healed)(model, healed.sites, law, recipe)


def _for_model(model: nn.Module, example: Tensor, how: Healing) -> tuple[list[Site], Healing]:
    """The sites, and the settings with all that they leave to the model filled in."""
    sites = find_sites(model, example, how.sites)
    if how.threat is None:
        return sites, how
    layers = layer_sites(model, example)
    deep = len(layers) >= _DEEP_LAYERS
    layers = layers if layers and how.sites is None else sites
    # Smoothing's noise is best removed at the input, by a network.
    small = deep and how.sites is None and how.smoothing is None
    outline = ModelSummary(sum(each.numel() for each in model.parameters()), layers, small)
    if isinstance(how.embedding, Adapts):
        how = how.model_copy(update={"embedding": how.embedding.for_model(outline)})
    if isinstance(how.trainer, Adapts):
        outline = replace(outline, deep=deep and _at_every_layer(how))
        how = how.model_copy(update={"trainer": how.trainer.for_model(outline)})
    return layers if _at_every_layer(how) else sites, how


def _at_every_layer(how: Healing) -> bool:
    return bool(getattr(how.embedding, "at_every_layer", False))
