"""Frozen, strictly checked options: the base of every plugin and experiment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePath
from typing import Annotated, Any, ClassVar, Protocol, TypeVar, runtime_checkable

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)

from selfhealing.api.errors import InputError, NotInstalledError, unknown

_base_folder: ContextVar[Path] = ContextVar("base_folder", default=Path())


@contextmanager
def relative_to(folder: Path) -> Iterator[None]:
    """Read every `UserPath` validated inside the block as relative to `folder`."""
    token = _base_folder.set(folder)
    try:
        yield
    finally:
        _base_folder.reset(token)


def user_path(path: PurePath) -> Path:
    """Return `path` made absolute, counting from the experiment file when there is one."""
    return (_base_folder.get() / Path(path).expanduser()).resolve()


def _parse_fraction(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not (isinstance(value, str) and "/" in value):
        return value
    numerator, _, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{value!r} is neither a number nor a fraction like '8/255'") from None


Number = Annotated[float, BeforeValidator(_parse_fraction)]
"""A finite float, which may be written as a fraction: `"8/255"`."""

UserPath = Annotated[Path, AfterValidator(user_path)]
"""A path that the user typed."""


class Options(BaseModel):
    """Immutable settings that refuse an unknown key with the nearest match."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        validate_default=True,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, options: Any) -> Any:
        for key in options if isinstance(options, Mapping) else ():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return options

    @classmethod
    def has_option(cls, name: str) -> bool:
        """Say whether `name` is one of the options."""
        return name in cls.model_fields

    def left_at_default(self, name: str) -> bool:
        """Say whether `name` is an option for which the user gave no value."""
        return self.has_option(name) and name not in self.model_fields_set


class Plugin(Options):
    """A plugin's fields are its options; its methods follow its kind's protocol."""

    version: ClassVar[int] = 1
    """Raise this when the same options give other results, so stored work is recomputed."""


@runtime_checkable
class NeedsResources(Protocol):
    """A plugin that needs packages, files or downloads which may be absent."""

    def check(self) -> None:
        """Raise `InputError` if one of them is."""


def can_default(plugin: object, option: str) -> bool:
    """Say whether `plugin` has this option, and the user gave no value for it."""
    return isinstance(plugin, Options) and plugin.left_at_default(option)


def with_default(plugin: Any, option: str, value: Any) -> Any:
    """Return `plugin` with `option` set to `value`, unless it lacks that or the user set it."""
    return plugin.model_copy(update={option: value}) if can_default(plugin, option) else plugin


_Parsed = TypeVar("_Parsed", bound=BaseModel)


def parse(schema: type[_Parsed], given: Mapping[str, Any], where: str = "") -> _Parsed:
    """Validate `given`, turning the first fault into a one-line `InputError`."""
    try:
        return schema.model_validate(dict(given))
    except ValidationError as error:
        # A misspelt key also leaves a required one missing, and the misspelling is the cause.
        fault = min(error.errors(), key=lambda candidate: candidate["type"] == "missing")
        cause = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            cause = "this key is required"
        elif fault["type"] != "value_error":
            cause = f"{cause[0].lower()}{cause[1:]}, not {repr(fault['input'])[:60]}"
        key = ".".join(str(part) for part in fault["loc"])
        missing = isinstance(fault.get("ctx", {}).get("error"), NotInstalledError)
        kind = NotInstalledError if missing else InputError
        raise kind(": ".join(part for part in (where, key, cause) if part)) from None
