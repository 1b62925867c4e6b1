"""What an ONNX classifier says beside its scores: its classes, and the one that it predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import pandas as pd

from selfhealing._internal.models.outside import with_lead
from selfhealing.api.errors import InputError
from selfhealing.plugins.models.onnx_graph import ancestors

_LABEL_NAMES = {"label", "labels", "output_label", "classlabel", "class", "predicted_label"}
_LABEL_NAMES |= {"prediction", "predictions", "predicted_class"}
_COPYING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", "ZipMap"}
_ORDER_KEEPING = _COPYING | {"LogSoftmax", "Sigmoid", "Softmax"}
_LOOKING_UP = ("ArrayFeatureExtractor", "Gather")


@dataclass(frozen=True)
class Answers:
    classes: list[Any] | None = None
    """The class of each column of scores, if the file names them."""
    label: str | None = None
    """The output with the predicted class, unless that is simply the one of highest score."""
    level: float = 0.0
    """Where a single score passes from the first class to the second."""

    def leading(self, scores: Any, labels: Any) -> Any:
        """Return an array of (batch, classes) scores in which each predicted class leads."""
        if labels.size != len(scores):
            return scores
        scores = scores.reshape(len(scores), -1)
        if scores.shape[1] == 1:
            scores = np.hstack([np.full_like(scores, self.level), scores])
        classes = self.classes or list(range(scores.shape[1]))
        given = labels.ravel().astype(int if labels.dtype == bool else labels.dtype)
        if ((answers := pd.Index(classes).get_indexer(given)) < 0).any():
            raise InputError(
                f"the file's output {self.label!r} gives {given[answers < 0][0]}, which is none of "
                f"its {len(classes)} classes"
            )
        if scores.shape[1] != len(classes):  # such as a score for each pair of classes
            return np.eye(len(classes), dtype=scores.dtype)[answers]
        if len(classes) == 2:  # a support vector machine gives −d for the class that d stands for
            mirrored = (scores.sum(1) == 0) & (scores.argmax(1) != answers)
            scores = np.where(mirrored[:, None], -scores, scores)
        return with_lead(scores, answers)


def answers_of(graph: onnx.GraphProto, scores: str, others: Sequence[str]) -> Answers:
    """Read them from `graph`. `others` are its outputs that hold no floating-point numbers."""
    makers = {name: node for node in graph.node for name in node.output}
    lineage = ancestors(graph, scores)
    listed = next(filter(None, map(class_names, reversed(lineage))), None)
    last_step = makers.get(_origin(scores, makers, _COPYING))
    level = 0.5 if last_step and last_step.op_type == "Sigmoid" else 0.0
    for name in others:
        if (node := makers.get(_origin(name, makers, _COPYING))) is None:
            continue
        if own := class_names(node):
            return Answers(own, name)
        if name.lower() not in _LABEL_NAMES:
            continue
        classes = listed
        table = next((each for each in graph.initializer if each.name in node.input[:1]), None)
        if node.op_type in _LOOKING_UP and table is not None:
            classes = onnx.numpy_helper.to_array(table).ravel().tolist()
            node = makers.get(_origin(node.input[1], makers, _COPYING), node)
        shared = {output for each in lineage for output in each.output}
        if node.op_type == "ArgMax" and _origin(node.input[0], makers, _ORDER_KEEPING) in shared:
            return Answers(classes)
        root = _origin(scores, makers, _ORDER_KEEPING)
        if any(root in each.input for each in ancestors(graph, name)):  # or else another head's
            return Answers(classes, name, level)
    return Answers(listed)


def class_names(node: onnx.NodeProto) -> list[Any] | None:
    """Return the classes that a classifier or a `ZipMap` of ai.onnx.ml lists."""
    for attribute in node.attribute:
        if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
            return [name.decode() for name in attribute.strings] or list(attribute.ints)
    return None


def _origin(name: str, makers: Mapping[str, onnx.NodeProto], passed: set[str]) -> str:
    """Return the value that `name` is made from, by operators among `passed` alone."""
    while name in makers and makers[name].op_type in passed:
        name = makers[name].input[0]
    return name
