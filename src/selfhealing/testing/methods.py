"""Checks on methods of healing."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import seeded
from selfhealing.api.errors import InputError, brief
from selfhealing.api.heal_settings import ARGUMENTS
from selfhealing.api.method import Method
from selfhealing.api.scores import class_scores
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.healing.faults import with_fault
from selfhealing.harness.healing.files import from_record, to_record
from selfhealing.harness.healing.heal import heal
from selfhealing.harness.healing.healed import Healed
from selfhealing.testing import toys

_MAX_DROP = 0.9
"""So wide that the few toy samples are enough, and the method has no reason to do nothing."""


def check_method(method: Any) -> Iterator[str]:
    if not isinstance(method, Method):
        raise InputError("It is no Method: subclass selfhealing.api.method.Method.")
    if others := method.arguments - ARGUMENTS:
        yield f"heal has no argument {min(others)!r}: make it a field of the method."
        return
    if method.serves("tensors"):
        model, data = toys.network(), toys.pictures()
        arguments: dict[str, Any] = {"data": data.train}
        inputs = {"input": data.test.take(slice(5))[0]}
    elif method.serves("texts"):
        reader, texts = toys.language_model(), toys.reviews()
        model, arguments = reader.model, {"data": (texts.texts, texts.labels)}
        arguments["tokenizer"] = reader.tokenizer
        inputs = dict(reader.collate(reader.encode(texts.texts[:5])))
    else:
        return  # the kit has no model of its modality
    arguments |= {"method": method, "max_drop": _MAX_DROP, **method.example}
    if "reference" in method.arguments:
        arguments["reference"], model = model, with_fault(model, {"name": "rounding", "bits": 2})
    weights = weights_digest(model)
    healed, again = (heal(model, **arguments) for _ in range(2))
    if weights_digest(model) != weights:
        yield "It changes the model's weights: train the law alone, as `Fitting.train` does."
    elif not _scores(healed, inputs).isfinite().all():
        yield "The healed model gives NaN or infinity."
    elif not _scores(healed, inputs).equal(_scores(again, inputs)):
        yield toys.UNSEEDED
    else:
        yield from _check_restored(method, healed, inputs)
    if "drop" not in healed.summary():
        yield (
            "Its summary doesn't state what it costs on clean data: add the figures of "
            "`held.cost(healed)`, as `shrink_to_allowance` returns them."
        )


def _check_restored(method: Method, healed: Healed, inputs: dict[str, Tensor]) -> Iterator[str]:
    """Rebuild the healed model as `load` does, without asking that the method be registered."""
    advice = "keep what it learns in the law, or rebuild it in `outer_control`."
    try:
        restored = from_record(to_record(healed), healed.model, method=method)
        if not torch.allclose(_scores(healed, inputs), _scores(restored, inputs), atol=1e-5):
            yield f"It behaves differently after saving and loading: {advice}"
    except Exception as error:  # whatever the method raises
        yield f"It can't be saved and loaded ({brief(error)}): {advice}"


def _scores(healed: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    with torch.no_grad(), seeded(0):
        return class_scores(healed(inputs["input"]) if "input" in inputs else healed(**inputs))
