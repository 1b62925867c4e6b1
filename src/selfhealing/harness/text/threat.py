"""A threat to texts: the attacks that a text must survive, or a fixed adversarial set."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import model_validator

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.lookup import describe
from selfhealing.api.errors import InputError, NotInstalledError
from selfhealing.api.options import Options, parse
from selfhealing.api.text import Rewriter, TextSource


class TextThreat(Options):
    """Attacks, all of which a text must survive, or a fixed set of adversarial texts."""

    attacks: tuple[Annotated[Rewriter, Built("attack")], ...] = ()
    data: Annotated[TextSource, Built("dataset")] | None = None
    label: str = ""
    """Its name in tables."""

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, spec: Any) -> Any:
        if isinstance(spec, Mapping) and spec.keys() & {"norm", "eps"}:
            raise ValueError("a threat to texts is an attack, such as 'edits', not a norm")
        if isinstance(spec, cls) or (isinstance(spec, Mapping) and "name" not in spec):
            return spec
        return {"attacks": spec if isinstance(spec, list | tuple) else [spec]}

    @model_validator(mode="after")
    def _usable(self) -> "TextThreat":
        if bool(self.attacks) == (self.data is not None):
            raise ValueError("give either attacks or data")
        for attack in self.attacks:
            try:
                attack.check()
            except InputError as error:
                raise NotInstalledError(f"{attack_name(attack)}: {error}") from None
        return self

    @classmethod
    def of(cls, spec: Any) -> "TextThreat":
        """Read a threat from its own table, an attack's name or table, or a list of attacks."""
        if isinstance(spec, Mapping) and "name" not in spec:
            return parse(cls, spec)
        return parse(cls, {"attacks": spec if isinstance(spec, list | tuple) else [spec]})

    @property
    def settings(self) -> dict[str, Any]:
        """The threat as results.json has it."""
        if self.data is not None:
            data = describe("dataset", self.data)
            parts = (str(data[key]) for key in ("name", "round", "split") if data.get(key))
            return {"label": self.label or " ".join(parts), "data": data}
        attacks = [describe("attack", attack) for attack in self.attacks]
        names = (attack.get("recipe", attack["name"]) for attack in attacks)
        return {"label": self.label or "+".join(names), "attacks": attacks}


def attack_name(attack: Rewriter) -> str:
    """Return the name under which the attack is registered."""
    return str(describe("attack", attack)["name"])
