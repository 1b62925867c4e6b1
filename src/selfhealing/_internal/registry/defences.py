"""Applying a defence plugin, so that it can reach neither the model itself nor test samples."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from selfhealing._internal.torch.state import seeded, set_mode
from selfhealing.api.data import Splits
from selfhealing.api.defence import Defence
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import placement


def defended(defence: Any, model: nn.Module, data: Splits, seed: int) -> nn.Module:
    """Return what `defence` makes of a copy of `model`, in eval mode on the model's device."""
    defend = defence.defend if isinstance(defence, Defence) else defence
    if not callable(defend):
        raise InputError("a defence is a function of (model, data), or has such a `defend`")
    try:
        copy = deepcopy(model)
    except Exception as error:  # each class refuses in its own way
        raise InputError(f"the model can't be copied: {brief(error)}") from error
    with seeded(seed), torch.enable_grad():
        defended_model = defend(copy, replace(data, test=data.train, undivided=None, held_out=None))
    if not isinstance(defended_model, nn.Module):
        raise InputError(
            f"a defence must return a torch.nn.Module, not {type(defended_model).__name__}"
        )
    set_mode(defended_model, False)
    return defended_model.to(placement(model)[0])
