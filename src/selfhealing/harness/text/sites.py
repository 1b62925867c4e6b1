"""Finding a language model's blocks by watching it run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing.api.control import Site
from selfhealing.api.errors import InputError, brief, unknown
from selfhealing.api.reader import probe_ids
from selfhealing.api.scores import main_tensor
from selfhealing.harness.healing.hooks import hooked
from selfhealing.harness.healing.sites import hookable

_PROBE = 7
_EARLY = {("bert", 24): 3, ("roberta", 12): 2, ("roberta", 24): 5, ("opt", 24): 6}
"""The blocks that the dissertation's author controls, by a model's type and depth."""
_USUALLY_EARLY = 4
"""Those of his DistilBERT, and of any model that he didn't use."""


def text_sites(model: nn.Module, names: Sequence[str] | None, longest: int) -> list[Site]:
    """The named sites, or else the embeddings and every block, in the order that they run.

    `word-embeddings` and `early-blocks` name those modules in any model.
    """
    ids = probe_ids(model, _PROBE)
    seen, given = _watch(model, ids)
    changed, _ = _watch(model, torch.cat([ids[:, :-2], ids[:, -3:-2], ids[:, -1:]], 1))
    feeding, blocks = _stack(model, seen, given)
    if names is None:
        names = [*feeding, *blocks]
    names = [each for name in names for each in _modules_called(name, model, blocks, seen)]
    if not names:
        raise InputError("no transformer blocks were found: name their modules as sites")
    for name in names:
        if name not in seen:
            raise unknown("site", name, seen)
        if len(seen[name]) != 1 or seen[name][0].shape[:-1] not in ((1, _PROBE), (_PROBE, 1)):
            raise InputError(f"the site {name!r} must give one state per token, once per pass")
    names = [name for name in seen if name in names]
    before, after = (each[names[-1]][0].flatten(0, 1)[:-2] for each in (seen, changed))
    causal = torch.equal(before, after) and not isinstance(
        model.get_submodule(names[-1]), nn.Embedding
    )
    shapes = {name: seen[name][0].shape for name in names}
    return [
        Site(name, (longest,), shape[2], int(shape[0] != 1), tokens=True, causal=causal)
        for name, shape in shapes.items()
    ]


def _watch(model: nn.Module, ids: Tensor) -> tuple[dict[str, list[Tensor]], dict[str, Any]]:
    """What each submodule returned, in the order that they finished, and what it was given."""
    seen: dict[str, list[Tensor]] = {}
    given: dict[str, Any] = {}

    def note(name: str, args: Any, output: Any) -> None:
        if (tensor := main_tensor(output)) is not None and tensor.is_floating_point():
            seen.setdefault(name, []).append(tensor)
            given[name] = args[0] if args else None

    try:
        with hooked({module: partial(note, name) for name, module in hookable(model)}):
            model(input_ids=ids, attention_mask=torch.ones_like(ids))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"the model fails on token ids: {brief(error)}") from error
    return seen, given


def _modules_called(
    name: str, model: Any, blocks: list[str], seen: dict[str, list[Tensor]]
) -> list[str]:
    found = []
    if name == "early-blocks":
        kind = getattr(getattr(model, "config", None), "model_type", "")
        found = blocks[: _EARLY.get((kind, len(blocks)), _USUALLY_EARLY)]
    elif name == "word-embeddings":  # An encoder and a decoder may share the table.
        table = model.get_input_embeddings().weight
        weights = {each: getattr(model.get_submodule(each), "weight", None) for each in seen}
        found = [each for each, weight in weights.items() if weight is table][:1]
    return found or [name]


def _stack(
    model: nn.Module, seen: dict[str, list[Tensor]], given: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """The module that feeds the first block, if there is one, and the blocks."""
    lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList)}
    if not lists:
        return [], []
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        # The decoder's tokens are shifted, so the attention mask doesn't mark their padding.
        lists = {name: m for name, m in lists.items() if "decoder" not in name.split(".")} or lists
    stack = max(lists, key=lambda name: sum(each.numel() for each in lists[name].parameters()))
    blocks = [f"{stack}.{index}" for index in range(len(lists[stack]))]
    order = list(seen)
    earlier = order[: next((i for i, n in enumerate(order) if n.startswith(f"{stack}.")), 0)]
    feeding = [name for name in earlier if seen[name][-1] is given.get(blocks[0])]
    feeding = feeding or [name for name in earlier if name.endswith(".embeddings")]
    return feeding[-1:], blocks
