"""The healthy model that a faulty one is healed towards, and the file of its statistics."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from selfhealing._internal.models.outside import described, outside_of
from selfhealing._internal.models.prepared import runnable
from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing._internal.tracking.moments import Moments, some_positions, typical_rows
from selfhealing._internal.tracking.passes import samples_in_a_pass
from selfhealing._internal.tracking.profiles import pooled, profile_of
from selfhealing._internal.tracking.sensitivity import sensitivities
from selfhealing.api.control import Site
from selfhealing.api.errors import InputError
from selfhealing.api.method import Fitting
from selfhealing.api.reference import HealthyState, Profile, StoredReference
from selfhealing.api.tensors import AnyTensors
from selfhealing.harness.core.storage import Record, under
from selfhealing.harness.healing.files import stored_sites

FORMAT, NOTE = 1, "reference"
_FEWEST_SAMPLES = 64
"""Statistics of fewer samples would be too rough, and would tell too much about each."""
_MOST_MIXED, _ROWS_TO_MIX = 256, 4
"""A covariance is stored for up to this many features, if there are so many rows for each."""
_BATCH_VALUES = 2**22


def read_reference(reference: Any) -> nn.Module | StoredReference | None:
    """Return the `reference` of `heal`: a module, or what the file at a path holds."""
    if isinstance(reference, str | PathLike):
        return _read(Path(reference).expanduser())
    if reference is not None and (not isinstance(reference, nn.Module) or outside_of(reference)):
        raise InputError(
            "reference is the healthy torch.nn.Module or the path of a file from save_reference, "
            f"not {described(reference)}"
        )
    return reference if reference is None else runnable(reference)


def _read(path: Path) -> StoredReference:
    record = Record.read(path)
    if NOTE not in record.notes:
        raise InputError(f"{path} holds no reference: write one with save_reference")
    if record.notes["format"] != FORMAT:
        raise InputError(f"{path} has format {record.notes['format']}: upgrade selfhealing")
    sites = stored_sites(record.notes)
    states = [HealthyState(**under(f"{index}.", record.tensors)) for index in range(len(sites))]
    names = record.notes[NOTE]["profiles"]
    profiles = {name: Profile(**under(f"{name}.", record.tensors)) for name in names}
    return StoredReference(sites, states, profiles, record.notes[NOTE]["task"])


def as_record(reference: StoredReference) -> Record:
    parts = [*enumerate(reference.states), *reference.profiles.items()]
    tensors = {
        f"{key}.{name}": tensor.float()
        for key, part in parts
        for name, tensor in vars(part).items()
    }
    sites = [asdict(site) for site in reference.sites]
    about = {"profiles": [*reference.profiles], "task": reference.task}
    notes = {"format": FORMAT, NOTE: about, "sites": sites}
    return Record(tensors, notes)


def measured_reference(fitting: Fitting) -> StoredReference:
    """Return the statistics of the model's states on its data."""
    if (count := len(samples := fitting.data.samples)) < _FEWEST_SAMPLES:
        raise InputError(f"a stored reference takes {_FEWEST_SAMPLES} samples or more, not {count}")
    sites = fitting.weighted_sites()
    if fitting.settings.sites is None and len(sites) > 1 and not sites[-1].grid:
        sites = sites[:-1]  # the scores' statistics follow the mix of classes, which may change
    moments = [Moments(_has_covariance(site, count)) for site in sites]
    size = fitting.settings.batch_size or samples_in_a_pass(sites, _BATCH_VALUES)
    profiles = _measure(fitting, sites, moments, fitting.batches(samples, size))
    weights = sensitivities(fitting, sites)
    largest = max(float(weight.max()) for weight in weights) or 1.0
    states = [
        HealthyState(*own.of_states(), weight / largest)
        for own, weight in zip(moments, weights, strict=True)
    ]
    task = describe("task", fitting.data.task) if profiles else None
    return StoredReference(sites, states, profiles, task)


def _has_covariance(site: Site, samples: int) -> bool:
    has_rows = samples * site.positions >= _ROWS_TO_MIX * site.features
    return site.features <= _MOST_MIXED and has_rows


def _measure(
    fitting: Fitting, sites: Sequence[Site], moments: Sequence[Moments], batches: Iterable[AnyBatch]
) -> dict[str, Profile]:
    """Add each site's states to its `moments`. Return the profiles of the inputs and scores."""

    def add(index: int, state: Tensor) -> Tensor:
        if not state.sum().isfinite():
            raise InputError(f"the model gives NaN or infinity at {sites[index].name!r}")
        moments[index].add(*typical_rows(*some_positions(state)))
        return state

    inputs, scores = [], []
    for batch, _ in track(batches, "Measuring states"):
        output = fitting.rollout(sites, batch)(add)
        if isinstance(batch, AnyTensors):
            inputs.append(pooled(batch))
            scores.append(pooled(fitting.scores_in(batch, output)))
    return {"inputs": profile_of(inputs), "scores": profile_of(scores)} if inputs else {}
