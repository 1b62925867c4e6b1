"""The settings of healing a language model, and threats to one."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, PositiveInt, model_validator

from selfhealing.api.errors import InputError
from selfhealing.api.options import Options
from selfhealing.api.text import Rewriter, TextSource
from selfhealing.harness.healing.settings import Loop, with_preset
from selfhealing.harness.registry import Built, describe

AttackField = Annotated[Rewriter, Built("attack")]


class Tuning(Options):
    attack: AttackField = cast(Any, "edits")
    """Makes examples against the undefended model, from held-out training texts."""
    samples: PositiveInt = 200


class TextHealing(Loop):
    tune: Annotated[
        Tuning | None, BeforeValidator(lambda given: {} if given is True else given or None)
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        embedding = {"name": "tucker", "measure": "singular-values"}
        return {"embedding": embedding, "controller": "pid", **with_preset(given)}


class TextThreat(Options):
    """Attacks, all of which a text must survive, or a fixed set of adversarial texts."""

    attacks: tuple[AttackField, ...] = ()
    data: Annotated[TextSource, Built("dataset")] | None = None
    label: str = ""
    """Its name in tables."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.keys() & {"norm", "eps"}:
            raise ValueError("a threat to texts is an attack, such as 'edits', not a norm")
        if isinstance(given, cls) or (isinstance(given, Mapping) and "name" not in given):
            return given
        return {"attacks": given if isinstance(given, list | tuple) else [given]}

    @model_validator(mode="after")
    def _usable(self) -> "TextThreat":
        if bool(self.attacks) == (self.data is not None):
            raise ValueError("give either attacks or data")
        for attack in self.attacks:
            try:
                attack.check()
            except InputError as error:
                raise InputError(f"{describe('attack', attack)['name']}: {error}") from None
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The threat as results.json has it."""
        if self.data is not None:
            data = describe("dataset", self.data)
            parts = (str(data[key]) for key in ("name", "round", "split") if data.get(key))
            return {"label": self.label or " ".join(parts), "data": data}
        attacks = [describe("attack", each) for each in self.attacks]
        names = (each.get("recipe", each["name"]) for each in attacks)
        return {"label": self.label or "+".join(names), "attacks": attacks}
