"""`save` and `load`: a fitted controller as one safetensors file, without the model's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.prepared import runnable
from selfhealing._internal.registry.lookup import build, installed
from selfhealing.api.control import Controller, Embedding, Law, Site, is_input_name
from selfhealing.api.errors import InputError
from selfhealing.api.method import Method
from selfhealing.api.scores import main_tensor, placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.core.identity import weights_digest
from selfhealing.harness.core.storage import Record, under
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer, healer_for
from selfhealing.harness.healing.migrations import as_first_released, stored_recipe
from selfhealing.harness.healing.site_fits import fitted_sites

FORMAT = 2
"""Format 2 names its method, and gave feedback a dead band. A file of format 1 has neither."""
_MOST_PROBED = 4096
"""So many values of the model's output on the probe are stored, which keeps the file small."""
_PROBE_TOLERANCE = 0.02
"""The same model's output may differ by this share on another device or in another precision."""


def save(healed: Healed, path: str | PathLike[str]) -> None:
    """Write the controller of a model that `heal` returned.

    The model's weights must be those that it was healed with. An existing file is replaced only
    if it holds a controller.
    """
    if not isinstance(healed, Healed):
        raise InputError(f"save takes what heal returned, not {type(healed).__name__}")
    if reason := why_not_loadable(healed):
        raise InputError(reason)
    if weights_digest(healed.model) != healed.recipe.weights:
        raise InputError(
            "the model's weights have changed since it was healed, so the saved controller "
            "would fit neither version: put the earlier weights back, or heal the model again"
        )
    to_record(healed).save(path, "recipe")


def why_not_loadable(healed: Healed) -> str | None:
    """Name a part of the controller that isn't registered, if it has one."""
    recipe = healed.recipe
    parts = {
        "method": recipe.method,
        "embedding": recipe.embedding,
        "controller": recipe.controller,
    }
    for kind, table in parts.items():
        if (name := table["name"]) not in installed().entries[kind]:
            return f"the {kind} {name} isn't registered, so it couldn't be loaded again"
    try:
        build("controller", recipe.controller)
    except InputError as error:
        return f"a part of the controller isn't registered, so it couldn't be loaded again: {error}"
    return None


def load(path: str | PathLike[str], model: nn.Module) -> Healed:
    """Put a saved controller back on the model that it was fitted to. Any other is refused."""
    record = Record.read(Path(path).expanduser())
    if "recipe" not in record.notes:
        instead = ": open it with Monitor.load" if "monitor" in record.notes else ""
        raise InputError(f"{path} holds no controller{instead}")
    if record.notes["format"] not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {record.notes['format']}: upgrade selfhealing")
    with frozen(model := runnable(model), 0):
        recipe = stored_recipe(record.notes)
        mismatch = f"{path} was fitted to a different model"
        healer = healer_for(model, texts=record.notes["sites"][0].get("tokens", False))
        if weights_digest(model) != recipe.weights:
            saved = record.tensors["behaviour"][0]
            probed = partial(_probed, healer, recipe.input_shape)
            if (old := as_first_released(model, recipe, saved, probed)) is None:
                raise InputError(f"{mismatch}: the weights differ")
            model = old
        modules = dict(model.named_modules())
        for site in record.notes["sites"]:
            if site["name"] not in modules and not is_input_name(site["name"]):
                raise InputError(f"{mismatch}: this one has no submodule {site['name']!r}")
        if not _alike(record.tensors["behaviour"], behaviour(healer, model, recipe.input_shape)):
            raise InputError(f"{mismatch}: the weights are the same, but the outputs differ")
        return from_record(record, model)


def to_record(healed: Healed) -> Record:
    """Return the tensors and the notes that a saved controller consists of."""
    notes: dict[str, Any] = {
        "format": FORMAT,
        "recipe": asdict(healed.recipe),
        "sites": [asdict(site) for site in healed.sites],
    }
    tensors = {f"law.{name}": tensor for name, tensor in healed.law.state_dict().items()}
    tensors |= healed.outer.stored() if healed.outer else {}
    healer = healer_for(healed.model, texts=healed.sites[0].tokens)
    tensors["behaviour"] = behaviour(healer, healed.model, healed.recipe.input_shape)
    return Record(tensors, notes)


def from_record(record: Record, model: nn.Module, **unregistered: Any) -> Healed:
    """Rebuild the healed model that `to_record` was given, around `model`.

    A `method`, `embedding` or `controller` that isn't registered is given as an instance.
    """
    recipe = stored_recipe(record.notes)
    sites = stored_sites(record.notes)
    embedding = build("embedding", unregistered.get("embedding", recipe.embedding), Embedding)
    controller = build("controller", unregistered.get("controller", recipe.controller), Controller)
    law = _restored_law(record, sites, embedding, controller).to(placement(model)[0])
    healed = Healed(model, sites, law.requires_grad_(False), recipe)
    method = build("method", unregistered.get("method", recipe.method), Method)
    outer = method.outer_control(recipe, record.tensors)
    return healed.with_outer(outer) if outer else healed


def stored_sites(notes: Mapping[str, Any]) -> list[Site]:
    return [Site(**{**site, "grid": tuple(site["grid"])}) for site in notes["sites"]]


def _restored_law(
    record: Record, sites: Sequence[Site], embedding: Embedding, controller: Controller
) -> Law:
    tensors = under("law.", record.tensors)
    projections = [
        embedding.restore(site, under(f"projections.{index}.", tensors))
        for index, site in enumerate(fitted_sites(sites, controller))
    ]
    others = {name: tensors[name] for name in tensors if not name.startswith("projections.")}
    return controller.restore(projections, others)


def behaviour(healer: Healer, model: nn.Module, input_shape: Sequence[int] | None) -> Tensor:
    """Return two passes over a fixed input, which tell apart models that share their weights."""
    with frozen(model, 0):
        flat = [_probed(healer, input_shape, model).flatten()[:_MOST_PROBED] for _ in range(2)]
    return torch.stack(flat).float().nan_to_num().cpu()


def _probed(healer: Healer, input_shape: Sequence[int] | None, model: nn.Module) -> Tensor:
    output = main_tensor(healer.probe(model, input_shape))
    return torch.zeros(0) if output is None else output


def _alike(saved: Tensor, present: Tensor) -> bool:
    """Return whether two results of `behaviour` may be the same model's."""
    if saved.shape != present.shape:
        return False
    is_random = not torch.allclose(saved[0], saved[1], rtol=1e-3, atol=1e-5)
    return is_random or bool((saved - present).norm() <= _PROBE_TOLERANCE * saved.norm())
