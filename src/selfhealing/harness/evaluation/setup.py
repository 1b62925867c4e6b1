"""What a robustness experiment asks of a modality."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from selfhealing.api.data import Samples, Splits
from selfhealing.api.modality import Modality
from selfhealing.harness.core.storage import Record
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer


class Setup:
    """One setting's model and data. Its class methods read the experiment file's keys."""

    default_threats: ClassVar[Sequence[Any]] = ()
    traced: ClassVar[int]
    """The test samples on which the error by layer is measured."""
    model: nn.Module
    """In eval mode, on the run's device."""
    data: Splits
    """With the model's own class numbers."""
    modality: Modality
    train: Callable[[], None] | None
    """Trains the model through the cache, if it is to be trained."""
    groups: Sequence[str] = ()
    """The group of each row of the test data, if it has groups."""
    identity: Sequence[Any]
    """What the model's answers depend on, beside the module itself."""

    def __init__(self, experiment: Any, device: torch.device, kept: dict[str, Any]) -> None:
        """It may leave in `kept` what the sweep's next setting can use again."""
        raise NotImplementedError

    def weights(self) -> Record:
        """The trained weights, as the run folder keeps them."""
        return Record(self.model.state_dict())

    @classmethod
    def healer(cls) -> Healer:
        """For the defaults of a defence's table."""
        raise NotImplementedError

    @classmethod
    def built_model(cls, spec: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def threat(cls, spec: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def check_keys(cls, experiment: Any) -> None:
        """Raise `InputError` for keys that don't go with this modality."""

    def attacks(self) -> str:
        """The attacks that run, in words."""
        raise NotImplementedError

    def timed(self, test: Samples) -> tuple[Any, float]:
        """The batch on which a pass is timed, and for how many seconds."""
        raise NotImplementedError

    def bound(self, threat: Any) -> Any:
        """`threat`, with what it must know of the data."""
        return threat

    def details(
        self, healed: Healed, result: Result, states: Mapping[str, list[Tensor]]
    ) -> dict[str, Any]:
        """Further keys for the row. `states` are the undefended `clean` and `attacked` ones."""
        return {}

    def examples(self, model: nn.Module, test: Samples, result: Result) -> dict[str, Tensor]:
        """Pictures for the report."""
        return {}
