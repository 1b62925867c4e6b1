"""What a robustness study needs of a model and its data, whatever their modality."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from selfhealing.api.data import Samples
from selfhealing.api.modality import Modality
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.healing.healed import Healed


class Subject:
    """A model in eval mode on its device, trained if the experiment asks, with its data."""

    modality: Modality
    model: nn.Module
    trained: bool
    """Whether the run trained it, and so keeps its weights."""
    classes: Sequence[str]
    test: Samples
    ids: Tensor
    """Each test sample's place in the data set."""
    identity: Sequence[Any]
    """What the model's answers depend on, beside the module itself."""
    fitting: Any
    """The data that defences are fitted on."""

    def attacks(self) -> str:
        """The attacks that run, in words."""
        raise NotImplementedError

    def fit(self, defence: Any) -> Healed:
        raise NotImplementedError

    def overhead(self, healed: Healed) -> float:
        """The healed forward pass's time over the plain one's."""
        raise NotImplementedError

    def bound(self, threat: Any) -> Any:
        """`threat`, with what it must know of the data."""
        return threat

    def fixed_set(self, threat: Any) -> tuple[Samples, Tensor] | None:
        """The samples and their ids, if `threat` is a set of adversarial inputs of its own."""
        return None

    def details(self, model: nn.Module, threat: Any, result: Result) -> dict[str, Any]:
        """Further keys for the row of `model` under `threat`."""
        return {}

    def examples(self, model: nn.Module, result: Result) -> dict[str, Tensor]:
        """Pictures for the report."""
        return {}
