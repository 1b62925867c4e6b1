"""A modality says what an input is: how it is read, scored, attacked, checked and healed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from selfhealing._internal.tables.encoding import Encoding
from selfhealing.api.attack import PassCounter
from selfhealing.api.control import Law, Site
from selfhealing.api.criterion import Criterion
from selfhealing.api.data import Listed, Samples, Splits
from selfhealing.api.errors import InputError
from selfhealing.api.labels import class_labels
from selfhealing.api.options import Plugin
from selfhealing.api.task import PredictionTask
from selfhealing.api.threat import Bounds, Corruption, Precomputed

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Finding:
    """Something about the model or the attacks that bears on the result."""

    code: str
    message: str
    trusted: bool = True
    """False if `robust` may be too high because of it."""

    def __str__(self) -> str:
        return self.message


@dataclass
class Evidence:
    """What a search adds to the result of one shard."""

    findings: list[Finding] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """Tallies that are summed over all shards, and handed to `Modality.conclude`."""
    columns: dict[str, Tensor] = field(default_factory=dict)
    """Further values for each sample."""


class Judging(Protocol):
    """The judge of one shard, as a search sees it. A batch is a tensor or a list."""

    inputs: Any
    labels: Tensor
    """What attacks are handed as labels: the true ones or, if the threat has any, the targets."""
    criterion: Criterion
    counter: PassCounter
    random: bool
    """Whether the model's scores change from call to call."""

    @property
    def alive(self) -> Tensor:
        """The rows that no attack has broken yet."""

    def submit(self, source: str, rows: Tensor, proposals: Any) -> int:
        """Check and score a proposal for each of `rows`. Return how many samples fell."""


@dataclass(frozen=True)
class ModelAndData:
    """The model and the data of one setting of an experiment, as a modality loaded them."""

    model: nn.Module
    """In eval mode, on the run's device."""
    data: Splits
    """With the model's own class numbers."""
    modality: "Modality"
    """The modality of the model's inputs, with the experiment's options."""
    identity: Sequence[Any]
    """What the model's answers depend on, beside the module itself."""
    attacks: str
    """The attacks that will run, in words."""
    train: Callable[[], None] | None = None
    """Trains the model through the cache, if it is to be trained."""
    groups: Sequence[str] = ()
    """The group of each row of the test data, if it has groups."""
    encoding: Encoding | None = None
    """For a table: how its columns became the model's inputs."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that the run folder keeps with the trained weights."""


@dataclass(frozen=True)
class Trace:
    """The undefended model's states at a controller's first site, as (samples, values)."""

    law: Law
    site: Site
    clean: Tensor
    attacked: Tensor


class Modality(Plugin):
    """A subclass defines `accepts`, `scorer`, `validate_proposals` and `search`.

    Its options are those arguments of `evaluate` that it takes. Inputs that aren't tensors must
    be JSON values, since that is how they are stored.

    An experiment file is read by the modality that accepts its data set, or else as one for tensors
    is. The model then decides which modality attacks and heals it, so `accepts_dataset` and the
    class methods after it are needed only for a new kind of data set.
    """

    transfer_first: ClassVar[bool] = True
    """Whether a defence meets the undefended model's examples before its own search. Then the
    undefended model meets the defence's too, so that the verdict compares equal searches."""
    default_threats: ClassVar[Sequence[Any]] = ()
    """The threats of an experiment that names none. Without any, it must name its own. With some,
    `attacks` and `effort` ask `evaluate` for an attack even if it is given no threat."""
    takes_defence_plugins: ClassVar[bool] = True
    """Whether an experiment's `defences` may list defence plugins beside those that heal."""
    traced_samples: ClassVar[int] = 128
    """The test samples on which an experiment measures the error by layer."""
    timed_seconds: ClassVar[float] = 1.5
    """How long an experiment spends on timing each defence."""

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        """Say whether `model` takes this kind of input. If none does, it takes tensors."""
        raise NotImplementedError

    def bound(self, model: nn.Module) -> "Modality":
        """Return this modality with what it must look up for `model`, such as a tokenizer."""
        return self

    def healer(self) -> Any:
        """Return a `selfhealing.healers.Healer`, or None for the general one."""
        return None

    def read(self, data: Any, model: nn.Module) -> Samples:
        """Read and check the user's data. By default it is a pair of a list and its labels."""
        if isinstance(data, Samples):
            return data
        inputs, labels = data
        if len(inputs) != len(labels):
            raise InputError(f"there are {len(inputs)} inputs but {len(labels)} labels")
        return Samples.of(Listed(list(inputs)), class_labels(torch.as_tensor(labels)))

    def task_of(self, samples: Samples) -> PredictionTask:
        """Return what the labels of `samples` mean, and so what a wrong answer is."""
        return samples.task

    def threat(self, spec: Any) -> Any:
        """Turn what the user gave as `threat` into a threat plugin's name or table."""
        return spec

    def without_threat(self, model: nn.Module, data: Any) -> "Modality":
        """Return this modality as it judges `data` that nothing changes.

        The `threat` that `check` and `columns` are then given is None, and nothing is searched.
        """
        return self

    def is_corruption(self, threat: Any) -> bool:
        """Return whether no attacker chooses this threat's changes."""
        return isinstance(threat, Corruption | Precomputed)

    def fixed_set(self, model: nn.Module, threat: Any, classes: Sequence[str]) -> Samples | None:
        """Return the samples, if `threat` is a set of adversarial inputs of its own.

        `classes` names the model's outputs, where the caller knows their names.
        """
        return None

    def check(self, model: nn.Module, samples: Samples, threat: Any) -> None:
        """Raise `InputError`, before any work, if these don't go together."""

    def shard_size(self, samples: Samples) -> int:
        """Return the number of samples that are attacked and stored together."""
        return 100

    def prepare(self, model: nn.Module, inputs: Any) -> tuple[Any, PassCounter]:
        """Return a shard's inputs as the model takes them, and a counter with their batch size."""
        return inputs, PassCounter()

    def scorer(self, model: nn.Module, inputs: Any) -> Callable[[Any], Tensor]:
        """Return the function from a batch like `inputs` to (batch, classes) scores."""
        raise NotImplementedError

    def validate_proposals(self, threat: Any, source: str, originals: Any, proposals: Any) -> Any:
        """Return `proposals` if `threat` allows every one, or else raise `AttackError`."""
        raise NotImplementedError

    def search(self, model: nn.Module, threat: Any, judge: Judging, seed: int) -> Evidence:
        """Attack one shard, and submit the proposals to `judge`. The caller seeds everything."""
        raise NotImplementedError

    def review(self, model: nn.Module, threat: Any, judge: Judging, evidence: Evidence) -> None:
        """Add to `evidence` once the judge has seen every proposal, transferred ones included."""

    def restore(self, stored: list[Any]) -> list[Any]:
        """Rebuild inputs that aren't tensors from their JSON form."""
        return stored

    def present(self, inputs: Any) -> Any:
        """Return a batch in the form in which the user gave it."""
        return inputs

    def columns(self, threat: Any, samples: Samples, worst: Samples) -> dict[str, Sequence[Any]]:
        """Return further columns for the table of samples."""
        return {}

    def conclude(
        self, threat: Any, counts: Counter[str], samples: int
    ) -> tuple[str, list[Finding]]:
        """Say how survivors were checked, and return any findings, from all shards' counts."""
        return "", []

    def timed_batch(self, model: nn.Module, test: Samples) -> Any:
        """Return the batch on which a pass is timed, or None for the healer's first."""
        return None

    def row_details(
        self, trace: Trace, samples: "pd.DataFrame", classes: Sequence[str]
    ) -> dict[str, Any]:
        """Return further keys for a healed model's row in an experiment's results.

        By default that is the reconstruction loss of Figure 3.6: the mean distance from an attacked
        input's first state, once it is projected on its embedding, to the clean input's own.
        """
        attacked = trace.attacked.reshape(len(trace.clean), -1, trace.site.features)
        projected = trace.law.projections[0](attacked).flatten(1)
        return {"reconstruction": float((projected - trace.clean).norm(dim=1).nanmean())}

    @classmethod
    def accepts_dataset(cls, dataset: type) -> bool:
        """Say whether this modality reads the experiments whose data set plugin has this class."""
        return False

    @classmethod
    def experiment_model(cls, spec: Any) -> Any:
        """Build the model plugin that an experiment's `model` names."""
        raise NotImplementedError

    @classmethod
    def experiment_threat(cls, spec: Any) -> Any:
        """Build one of an experiment's `threats`."""
        raise NotImplementedError

    @classmethod
    def check_experiment(cls, experiment: Any) -> None:
        """Raise `InputError` for keys of an experiment that don't go with this modality."""

    @classmethod
    def load_experiment(
        cls, experiment: Any, device: torch.device, cache: dict[str, Any]
    ) -> ModelAndData:
        """Load one setting's model and data. A sweep's next setting gets the same `cache`."""
        raise NotImplementedError


@runtime_checkable
class Bounded(Protocol):
    """A modality whose inputs have a range of valid values."""

    @property
    def bounds(self) -> Bounds:
        """The least and the most that a value may be, or None for no limit."""


def bounds_of(modality: Modality) -> Bounds:
    """Return the range of the modality's valid values, or None if it has none."""
    return modality.bounds if isinstance(modality, Bounded) else None
