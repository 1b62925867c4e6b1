"""An experiment's language model and texts, and what its results say about them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

import pandas as pd
import torch

from selfhealing._internal.registry.lookup import build, installed
from selfhealing._internal.torch.state import seeded
from selfhealing.api.control import LinearProjection, ScalarGains
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Modality, ModelAndData, Trace
from selfhealing.api.text import TextModel, TextTrainer
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.inputs.shorthands import as_table
from selfhealing.harness.text.reading import as_samples, matched_texts
from selfhealing.harness.text.threat import attack_name
from selfhealing.harness.training.cache import train_once

_QUOTED_TEXTS = 5
_IDENTIFYING_TEXTS = 64
"""The tokens of this many texts stand for the tokenizer's settings and any template."""


def language_model(spec: Any) -> Any:
    """Build the model plugin. Any name that isn't a plugin's is a Hugging Face model's."""
    table = as_table(spec)
    if not installed().has("model", str(table.get("name"))):
        table |= {"name": "huggingface-text", "id": table.get("name")}
    return build("model", table, TextModel)


def check_experiment(experiment: Any) -> None:
    """Refuse the keys and trainers that are for tensors, and two threats with the same label."""
    settings = dict(experiment)
    for key, default in Evaluation():
        if settings[key] != default:
            raise InputError(f"{key} doesn't apply to texts, whose attacks are their threats")
    if not isinstance(experiment.trainer, TextTrainer | None):
        raise InputError("trainer: a language model needs 'lora', 'lora-at' or 'freelb'")
    labels = [threat.settings["label"] for threat in experiment.threats]
    for label in labels:
        if labels.count(label) > 1:
            raise InputError(
                f"two threats are called {label!r}: write {{label = ..., attacks = [...]}}"
            )


def load_experiment(
    make_modality: Callable[..., Modality], experiment: Any, device: torch.device
) -> ModelAndData:
    """Read the texts, and load the language model with its tokenizer."""
    texts, trainer, seed = experiment.data.texts(), experiment.trainer, experiment.seed
    with seeded(seed):
        reader = experiment.model.reader(texts.classes, trainer is not None)
    model = reader.model.to(device).eval()
    modality = make_modality(tokenizer=reader.tokenizer)
    texts = matched_texts(texts, reader.names)
    undivided = as_samples(texts.undivided) if texts.undivided else None
    data = Splits(as_samples(texts.train), as_samples(texts.test), texts.classes, None, undivided)
    identity = [
        reader.tokenizer.get_vocab(),
        reader.encode(texts.test.texts[:_IDENTIFYING_TEXTS]),
        reader.longest,
    ]
    # This takes all test texts, since a small subset can't show that labels are in another order.
    check_label_order = partial(modality.check, model, data.test, None)

    def train() -> None:
        fine_tune = partial(trainer.train, reader, texts.train)
        train_once(model, fine_tune, seed, trainer, texts.train, identity)
        check_label_order()

    if trainer is None:
        check_label_order()
    attacks = _attack_names(experiment)
    return ModelAndData(model, data, modality, identity, attacks, trainer and train)


def _attack_names(experiment: Any) -> str:
    names = (attack_name(attack) for threat in experiment.threats for attack in threat.attacks)
    return ", ".join(dict.fromkeys(names)) or "a fixed set of adversarial texts"


def broken_texts(samples: pd.DataFrame, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Return the first few texts that an attack broke, each with its label and the answer."""
    broken = samples[samples["broken_by"] != ""]
    return [
        {
            "text": row["text"],
            "adversarial": row["adversarial"],
            "label": classes[row["label"]],
            "answer": classes[row["adversarial_prediction"]],
        }
        for row in broken.head(_QUOTED_TEXTS).to_dict("records")
    ]


def predicted_errors(trace: Trace) -> list[float]:
    """Return Theorem 4.2.1's relative error at each site, from the states at the first.

    The part of the first error that lies off the subspace shrinks by αₜ at each site. A law
    without subspaces or gains has no prediction.
    """
    law, projection = trace.law, trace.law.projections[0]
    if not (isinstance(projection, LinearProjection) and isinstance(law, ScalarGains)):
        return []
    error = trace.attacked - trace.clean
    size = trace.clean.norm(dim=1).clamp(min=1e-12)
    inside = (error @ projection.basis).square().sum(1)
    outside = (error.square().sum(1) - inside).clamp(min=0)
    shares_left = accumulate((1 - gain for gain in law.site_gains()), mul)
    return [float(((inside + share**2 * outside).sqrt() / size).nanmean()) for share in shares_left]
