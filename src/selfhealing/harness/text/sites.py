"""Finding a language model's blocks by watching it run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.language.sentences import network_of, run_on_tokens
from selfhealing.api.control import Site
from selfhealing.api.errors import InputError, brief, unknown
from selfhealing.api.reader import probe_ids
from selfhealing.api.scores import main_tensor
from selfhealing.harness.healing.hooks import hooked
from selfhealing.harness.healing.sites import hookable, is_normalisation

_PROBE = 7
"""The number of tokens in the text that the model is watched on."""
_MOST_FEATURES = 2**14
"""A wider layer has an output for each word of the vocabulary, too many to hold for a batch."""
_EARLY = {("bert", 24): 3, ("roberta", 12): 2, ("roberta", 24): 5, ("opt", 24): 6}
"""The blocks that the dissertation's author controls, by a model's type and depth."""
_USUALLY_EARLY = 4
"""The number of early blocks in the author's DistilBERT, and in any model that he didn't use."""


def text_sites(model: nn.Module, names: Sequence[str] | None, longest: int) -> list[Site]:
    """Return the named sites, or else the embeddings and every block, in the order they run.

    `word-embeddings` and `early-blocks` name those modules in any model.
    """
    ids = probe_ids(model, _PROBE)
    outputs, inputs = _record_pass(model, ids)
    changed_outputs, _ = _record_pass(
        model, torch.cat([ids[:, :-2], ids[:, -3:-2], ids[:, -1:]], 1)
    )
    feeding, blocks = _find_blocks(model, outputs, inputs)
    if names is None:
        names = [*feeding, *blocks]
    names = [module for name in names for module in _modules_called(name, model, blocks, outputs)]
    if not names:
        raise InputError("no transformer blocks were found: name their modules as sites")
    for name in names:
        if name not in outputs:
            raise unknown("site", name, outputs)
        if len(outputs[name]) != 1 or outputs[name][0].shape[:-1] not in ((1, _PROBE), (_PROBE, 1)):
            raise InputError(f"the site {name!r} must give one state per token, once per pass")
    names = [name for name in outputs if name in names]
    # The model is causal if changing a late token leaves the earlier ones' states as they were.
    before = outputs[names[-1]][0].flatten(0, 1)[:-2]
    after = changed_outputs[names[-1]][0].flatten(0, 1)[:-2]
    is_lookup = isinstance(model.get_submodule(names[-1]), nn.Embedding)
    causal = torch.equal(before, after) and not is_lookup
    shapes = {name: outputs[name][0].shape for name in names}
    return [
        Site(name, (longest,), shape[2], int(shape[0] != 1), tokens=True, causal=causal)
        for name, shape in shapes.items()
    ]


def weighted_text_names(model: nn.Module) -> list[str]:
    """Return the layers and normalisations that give one state for each token, once in a pass."""
    outputs, _ = _record_pass(model, probe_ids(model, _PROBE))
    is_paired = getattr(getattr(model, "config", None), "is_encoder_decoder", False)

    def can_be_a_site(name: str) -> bool:
        module, (first, *again) = model.get_submodule(name), outputs[name]
        has_matrix = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        is_layer = has_matrix and not isinstance(module, nn.Embedding)
        by_token = not again and first.shape[:-1] in ((1, _PROBE), (_PROBE, 1))
        in_decoder = is_paired and "decoder" in name.split(".")
        is_usable = by_token and first.shape[-1] <= _MOST_FEATURES and not in_decoder
        return is_usable and (is_layer or is_normalisation(module))

    return list(filter(can_be_a_site, outputs))


def run_on_ids(model: nn.Module, ids: Tensor) -> Any:
    """Return the model's output on a batch without padding, or refuse a model that needs more."""
    try:
        return run_on_tokens(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"the model fails on token ids: {brief(error)}") from error


def _record_pass(model: nn.Module, ids: Tensor) -> tuple[dict[str, list[Tensor]], dict[str, Any]]:
    """Return each submodule's outputs, in the order that they finished, and its input."""
    outputs: dict[str, list[Tensor]] = {}
    inputs: dict[str, Any] = {}

    def note(name: str, args: Any, output: Any) -> None:
        if (tensor := main_tensor(output)) is not None and tensor.is_floating_point():
            outputs.setdefault(name, []).append(tensor)
            inputs[name] = args[0] if args else None

    with hooked({module: partial(note, name) for name, module in hookable(model)}):
        run_on_ids(model, ids)
    return outputs, inputs


def _modules_called(
    name: str, model: Any, blocks: list[str], outputs: dict[str, list[Tensor]]
) -> list[str]:
    """Return the modules that a site's name stands for."""
    modules = []
    if name == "early-blocks":
        kind = getattr(getattr(model, "config", None), "model_type", "")
        modules = blocks[: _EARLY.get((kind, len(blocks)), _USUALLY_EARLY)]
    elif name == "word-embeddings":  # An encoder and a decoder may share the table.
        table = network_of(model).get_input_embeddings().weight
        weights = {
            module: getattr(model.get_submodule(module), "weight", None) for module in outputs
        }
        modules = [module for module, weight in weights.items() if weight is table][:1]
    return modules or [name]


def _find_blocks(
    model: nn.Module, outputs: dict[str, list[Tensor]], inputs: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Return the module that feeds the first block, if there is one, and the blocks."""
    lists = {
        name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)
    }
    if not lists:
        return [], []
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        # The decoder's tokens are shifted, so the attention mask doesn't mark their padding.
        lists = {
            name: module for name, module in lists.items() if "decoder" not in name.split(".")
        } or lists
    stack = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
    blocks = [f"{stack}.{index}" for index in range(len(lists[stack]))]
    order = list(outputs)
    inside = (index for index, name in enumerate(order) if name.startswith(f"{stack}."))
    earlier = order[: next(inside, 0)]
    feeding = [name for name in earlier if outputs[name][-1] is inputs.get(blocks[0])]
    feeding = feeding or [name for name in earlier if name.endswith(".embeddings")]
    return feeding[-1:], blocks
