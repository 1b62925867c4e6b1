"""The keys of an experiment on faults in the weights."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, PositiveInt, model_validator

from selfhealing._internal.registry.lookup import describe
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number
from selfhealing.harness.evaluation.faults import DRAWS
from selfhealing.harness.healing.faults import read_faults
from selfhealing.harness.robustness.experiment import Robustness

_OF_ROBUSTNESS = (
    *("defences", "threats", "target", "sweep", "published"),
    *("traced_samples", "save_adversarial"),
)


class Faults(Robustness):
    """The model and the data are read as in a robustness experiment. Nothing is attacked."""

    faults: Annotated[
        Any,
        PlainValidator(read_faults),
        PlainSerializer(lambda faults: [describe("fault", fault) for fault in faults]),
    ]
    """Each is a name or a table. A list as its strength stands for one fault at each value."""
    draws: PositiveInt = DRAWS
    """The number of faulty models for each random fault."""
    budget: Number | None = Field(default=None, gt=0)
    """As in `heal`."""
    fit_samples: PositiveInt | None = 512
    """Heal on a seeded random subset of this many training samples."""

    @property
    def fits_defences(self) -> bool:
        return True

    @property
    def may_test_on_all(self) -> bool:
        return False

    @model_validator(mode="wrap")
    @classmethod
    def _without_attacks(cls, given: Any, validate: Any) -> Any:
        if not isinstance(given, Mapping):
            return validate(given)
        if strays := [key for key in _OF_ROBUSTNESS if given.get(key)]:
            raise InputError(f"{strays[0]} is for a robustness experiment, and not for faults")
        if isinstance(given.get("model"), list):
            raise InputError("an experiment on faults takes one model")
        return validate({**given, "threats": [], "defences": []})
