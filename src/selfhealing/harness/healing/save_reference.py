"""`save_reference`: a small file from which a faulty model can be healed without the original."""

from collections.abc import Sequence
from os import PathLike
from time import monotonic
from typing import Any

from torch import nn

from selfhealing._internal.models.prepared import runnable
from selfhealing._internal.registry.lookup import Spec
from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.scores import placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.healing.apparent_task import task_spec
from selfhealing.harness.healing.fitting import ModelFitting
from selfhealing.harness.healing.heal import check_can_be_healed, read_data, settings_of
from selfhealing.harness.healing.healer import healer_for
from selfhealing.harness.healing.reference import NOTE, as_record, measured_reference


def save_reference(
    model: nn.Module,
    data: Any,
    path: str | PathLike[str],
    *,
    sites: Sequence[str] | None = None,
    task: Spec | Sequence[Spec] | None = None,
    batch_size: int | None = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> None:
    """Write the statistics of a healthy model's states, for `heal(faulty, data, reference=path)`.

    The file has each site's mean, its covariance or variances, and its features' effect on the
    output. It holds no sample. The data that a faulty model is later healed on must be like `data`.

    Args:
        model: The healthy model.
        data: At least 64 samples, in any form that `heal` takes.
        path: The file to write. An existing one is replaced only if it holds a reference.
        sites: Submodules' names. The default is every layer and normalisation before the head.
        task: As in `heal`.
        batch_size: As in `heal`.
        tokenizer: As in `heal`.
        seed: Decides which samples and positions are measured.
    """
    check_can_be_healed(model)
    model = runnable(model)
    healer = healer_for(model, {} if tokenizer is None else {"tokenizer": tokenizer})
    given = {"reference": model, "sites": sites, "task": task_spec(task), "batch_size": batch_size}
    settings, started = settings_of(healer, given), monotonic()
    with frozen(model, seed), without_autocast(placement(model)[0]):
        healer, read = read_data(healer, model, data, settings, started)
        healer.check_data(model, read, settings)
        fitting = ModelFitting(healer, model, read, settings, seed, None, started)
        as_record(measured_reference(fitting)).save(path, NOTE)
