"""A modality says what an input is: how it is read, scored, attacked, checked and healed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from selfhealing.api.attack import PassCounter
from selfhealing.api.criterion import Criterion
from selfhealing.api.data import Listed, Samples, class_labels
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin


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
        """Check and score a proposal for each of `rows`. Returns how many samples fell."""


class Modality(Plugin):
    """A subclass defines `accepts`, `scorer`, `validate_proposals` and `search`.

    Its options are those arguments of `evaluate` that it takes. Inputs that aren't tensors must
    be JSON values, since that is how they are stored.
    """

    transfer_first: ClassVar[bool] = True
    """Whether a defence meets the undefended model's examples before its own search. Then the
    undefended model meets the defence's too, so that the verdict compares equal searches."""

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        """Whether `model` takes this kind of input. Tensors are used if no other modality does."""
        raise NotImplementedError

    def bound(self, model: nn.Module) -> "Modality":
        """This modality with whatever it must look up for `model`, such as a tokenizer."""
        return self

    def healer(self) -> Any:
        """A `selfhealing.healers.Healer`, or None for the general one."""
        return None

    def read(self, data: Any, model: nn.Module) -> Samples:
        """The user's data, checked. By default it is a pair of a list and its labels."""
        if isinstance(data, Samples):
            return data
        inputs, labels = data
        if len(inputs) != len(labels):
            raise InputError(f"there are {len(inputs)} inputs but {len(labels)} labels")
        return Samples.of(Listed(list(inputs)), class_labels(torch.as_tensor(labels)))

    def threat(self, spec: Any) -> Any:
        """What the user gave as `threat`, in the form of a threat plugin's name or table."""
        return spec

    def fixed_set(self, model: nn.Module, threat: Any, classes: Sequence[str]) -> Samples | None:
        """The samples, if `threat` is a set of adversarial inputs of its own.

        `classes` names the model's outputs, where the caller knows their names.
        """
        return None

    def check(self, model: nn.Module, samples: Samples, threat: Any) -> None:
        """Raise `InputError`, before any work, if these don't go together."""

    def shard_size(self, samples: Samples) -> int:
        """The number of samples that are attacked and stored together."""
        return 100

    def prepare(self, model: nn.Module, inputs: Any) -> tuple[Any, PassCounter]:
        """A shard's inputs as the model takes them, and a counter with their batch size."""
        return inputs, PassCounter()

    def scorer(self, model: nn.Module, inputs: Any) -> Callable[[Any], Tensor]:
        """The function from a batch like `inputs` to (batch, classes) scores."""
        raise NotImplementedError

    def validate_proposals(self, threat: Any, source: str, originals: Any, proposals: Any) -> Any:
        """`proposals`, if `threat` allows every one. Otherwise it raises `AttackError`."""
        raise NotImplementedError

    def search(self, model: nn.Module, threat: Any, judge: Judging, seed: int) -> Evidence:
        """Attack one shard, and submit the proposals to `judge`. The caller seeds everything."""
        raise NotImplementedError

    def review(self, model: nn.Module, threat: Any, judge: Judging, evidence: Evidence) -> None:
        """Add to `evidence` once the judge has seen every proposal, transferred ones included."""

    def restore(self, stored: list[Any]) -> list[Any]:
        """Inputs that aren't tensors, from their JSON form."""
        return stored

    def present(self, inputs: Any) -> Any:
        """A batch in the form in which the user gave it."""
        return inputs

    def columns(self, threat: Any, samples: Samples, worst: Samples) -> dict[str, Sequence[Any]]:
        """Further columns for the table of samples."""
        return {}

    def conclude(
        self, threat: Any, counts: Counter[str], samples: int
    ) -> tuple[str, list[Finding]]:
        """From all shards' counts: a sentence on how survivors were checked, and any findings."""
        return "", []
