"""Telling class scores from amounts and embeddings, where the labels don't tell.

Without labels, a model's outputs are taken for class scores only if one of these shows it:

- They are probabilities or their logarithms, they are called `logits`, or the model names its
  classes.
- One of them stands out above the others in most samples, as no output stands out below.
- There are at most ten, and their sum hardly varies. Training on cross-entropy never moves it.

Any other model is refused, such as one with a single output and no sigmoid. Give labels then, or
name the `task`. An output is taken for an embedding only if it has length 1 or a name such as
`last_hidden_state`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.outputs import output_tensors
from selfhealing._internal.models.prepared import config_of, preparation_of
from selfhealing._internal.models.probabilities import gives_probabilities
from selfhealing._internal.models.scorer import Scorer, run_checked
from selfhealing.api.errors import InputError
from selfhealing.api.fitting_data import FittingData

_ENOUGH = 512
"""The number of samples that the outputs are judged on."""
_FOR_ANSWERS, _LEAST_AMONG_LABELS = 64, 0.25
"""On this many samples, a classifier answers with one of the data's classes at least this often."""
_STANDS_OUT = 1.4
"""The mean lead of the highest output, over that in the outputs' mirror image. Small trained
classifiers had 1.5 to 3.2 unless they were weak, and regressors and embeddings 0.7 to 1.25."""
_LEAST_NEGATIVE = 0.25
"""Counts and rectified features stand out above too, but unlike logits they are never negative."""
_STEADY_SUM, _FEW_OUTPUTS = 0.2, 10
"""The variance of the sum, over what it would be for independent outputs. An embedding's sum is
steady too if it is normalised, but an embedding has more outputs than this."""


def check_gives_class_scores(model: nn.Module, data: FittingData) -> None:
    """Refuse a model whose outputs on unlabelled `data` may be anything but class scores."""
    example = data.example[:4]
    scorer = Scorer.probe(model, example)
    config = config_of(model)
    other_task = getattr(config, "problem_type", None) not in (None, "single_label_classification")
    if not other_task and (
        _is_declared(model, example, scorer) or _are_like_logits(_scores(scorer, data))
    ):
        return
    task = "masks" if scorer.form == "pixels" else "classes"
    raise InputError(
        "without labels, nothing shows that this model's outputs are class scores, and they may "
        f'be amounts or an embedding: give labels, or task="{task}" if they are class scores. The '
        'other tasks are "amounts", "embedding" and "several-labels"'
    )


def check_answers_in_the_labels(model: nn.Module, data: FittingData) -> None:
    """Refuse a wide output that seldom peaks at any of the labels, as an embedding doesn't.

    Its accuracy would be near 0 with or without control, so the allowance would protect nothing.
    """
    scorer, labels = Scorer.probe(model, data.example), data.samples.labels
    if labels.ndim > 1 or scorer.classes <= max(_FEW_OUTPUTS, 2 * len(labels.unique())):
        return
    some = data.thinned(_FOR_ANSWERS).samples.batches(len(data.example))
    answers = torch.cat([scorer(inputs.to(data.example.device)).argmax(1) for inputs, _ in some])
    if torch.isin(answers.cpu(), labels).double().mean() < _LEAST_AMONG_LABELS:
        raise InputError(
            f"the model has {scorer.classes} outputs, and the highest is seldom one of the "
            f"{len(labels.unique())} labels: number the labels as the model does, or give "
            'task="embedding" if the outputs are no class scores'
        )


def _is_declared(model: nn.Module, example: Any, scorer: Scorer) -> bool:
    preparation = preparation_of(model)
    if preparation.labels or preparation.probabilities or scorer.threshold:
        return True
    output: Any = run_checked(model, example)
    if {"logits", "logit"} & output_tensors(output).keys():
        return getattr(config_of(model), "num_labels", 2) > 1  # one of those is a regressor's
    return scorer.form == "classes" and gives_probabilities(model, example.to(scorer.dtype))


def _scores(scorer: Scorer, data: FittingData) -> Tensor:
    """Return the scores of some of the samples, with a row for each sample or pixel."""
    parts = []
    for inputs, _ in data.thinned(_ENOUGH).samples.batches(len(data.example)):
        scores = scorer(inputs.to(data.example.device)).movedim(1, -1).flatten(0, -2)
        parts.append(scores[torch.randperm(len(scores))[: 8 * len(inputs)]].cpu().double())
    return torch.cat(parts)


def _are_like_logits(scores: Tensor) -> bool:
    if not scores[:, 0].any():  # a single output, to which the scorer added a column of zeros
        return False
    if any(((total - 1).abs() < 1e-2).all() for total in (scores.exp().sum(1), scores.sum(1))):
        return True
    lead, mirrored_lead = _mean_lead(scores), _mean_lead(2 * scores.mean(0) - scores)
    if lead > _STANDS_OUT * mirrored_lead and (scores < 0).double().mean() > _LEAST_NEGATIVE:
        return True
    steady_sum = scores.sum(1).var() < _STEADY_SUM * scores.var(0).sum()
    return bool(steady_sum) and scores.shape[1] <= _FEW_OUTPUTS


def _mean_lead(scores: Tensor) -> float:
    first, second = scores.topk(2, dim=1).values.T
    return float((first - second).mean())
