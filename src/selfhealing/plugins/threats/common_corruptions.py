"""The common corruptions of Hendrycks and Dietterich (2019), made from the user's own pictures."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal
from zlib import crc32

import imagecorruptions
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.layout import OnImages
from selfhealing.api.options import Plugin
from selfhealing.api.threat import CorruptedSet
from selfhealing.plugins.threats import small_corruptions
from selfhealing.plugins.threats.corrupted import corruption_key

FAMILIES = {
    name: imagecorruptions.get_corruption_names(name)
    for name in ("noise", "blur", "weather", "digital")
}
_KINDS = [kind for kinds in FAMILIES.values() for kind in kinds]
EXTRA = imagecorruptions.get_corruption_names("validation")
"""Speckle noise, Gaussian blur, spatter and saturation, which ImageNet-C keeps for validation."""
_SEEDED_APART = ("impulse_noise", "glass_blur")
"""The library draws these from generators of their own."""
_LEAST_SIDE = 8


class CommonCorruptions(Plugin, OnImages):
    """15 kinds of noise, blur, weather and digital damage, each at five severities.

    They are those of Hendrycks and Dietterich (2019), for grey or colour pictures that run from 0
    to 1.

    The severities are those of CIFAR-10-C, Tiny ImageNet-C or ImageNet-C, whichever size is nearest
    to the pictures' shorter side, unless you give `side` as 32, 64 or 224. ImageNet-C's come from
    the library `imagecorruptions`. It has no others, so the smaller sizes are our own code with the
    authors' constants. The copies are therefore like the published files and not equal to them: to
    compare with a paper, read those files with `corrupted-sets`.
    """

    from_test: ClassVar[bool] = True
    corruptions: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Kinds, such as `fog`, or the families noise, blur, weather and digital. By default, all.
    With ImageNet-C's severities there is also the family `extra`, with its four further kinds."""
    severities: tuple[Annotated[int, Field(ge=1, le=5)], ...] = Field((1, 2, 3, 4, 5), min_length=1)
    """From 1, the mildest, to 5."""
    side: Literal[32, 64, 224] | None = None
    """Whose severities to use: CIFAR-10-C's, Tiny ImageNet-C's or ImageNet-C's. The default is
    the nearest to the pictures' shorter side."""

    @property
    def settings(self) -> dict[str, Any]:
        severities = () if len(self.severities) == 5 else self.severities
        label = " ".join(["common-corruptions", *(self.corruptions or ()), *map(str, severities)])
        return {"label": label, "name": "common-corruptions", **self.model_dump(mode="json")}

    def sets(self, test: Samples, seed: int) -> list[CorruptedSet]:
        first = test.take(slice(1))[0]
        first = first[:, None] if isinstance(first, Tensor) and first.ndim == 3 else first
        if not isinstance(first, Tensor) or first.ndim != 4:
            raise InputError("the common corruptions are for pictures, with a height and a width")
        axis = self.axis(first)
        channels, *sides = first.movedim(axis, 1).shape[1:]
        if channels not in (1, 3) or min(sides) < _LEAST_SIDE:
            raise InputError(
                f"the common corruptions take grey or colour pictures of at least {_LEAST_SIDE} "
                f"pixels a side, not shape {tuple(first.shape[1:])}"
            )
        nearest: int = min((32, 64, 224), key=lambda size: abs(np.log(size / min(sides))))
        side = self.side or nearest
        if side == 224 and min(sides) < 32:
            raise InputError("ImageNet-C's severities need pictures of at least 32 pixels a side")
        if side != 224 and (extra := set(self._kinds()) & set(EXTRA)):
            raise InputError(f"{min(extra)} has only ImageNet-C's severities: give side = 224")
        labels = test.labels[test.ids]
        return [
            CorruptedSet(
                kind, level, Samples.of(_Copies(test, kind, level, side, axis, seed), labels)
            )
            for kind in self._kinds()
            for level in dict.fromkeys(self.severities)
        ]

    def _kinds(self) -> list[str]:
        """Return the kinds that `corruptions` names, with each family replaced by its kinds."""
        keys = [corruption_key(name) for name in self.corruptions or FAMILIES]
        families = {**FAMILIES, "extra": EXTRA}
        for key in set(keys) - {*_KINDS, *EXTRA, *families}:
            raise unknown("corruption", key, [*families, *_KINDS, *EXTRA])
        return list(dict.fromkeys(kind for key in keys for kind in families.get(key, [key])))


@dataclass(frozen=True)
class _Copies:
    """Corrupted pictures, which are made when they are read.

    A picture's pixels are its seed, so neither its order nor its batch counts.
    """

    clean: Samples
    kind: str
    severity: int
    side: int
    axis: int
    seed: int

    def __getitem__(self, rows: Tensor) -> Tensor:
        clean = self.clean.take(rows)[0]
        batch = clean[:, None] if clean.ndim == 3 else clean
        pictures = (255 * batch.movedim(self.axis, -1)).round().clamp(0, 255).byte().cpu().numpy()
        with seeded(0):
            corrupted = np.stack([*map(self._corrupted, pictures)])
        return torch.from_numpy(corrupted).movedim(-1, self.axis).reshape(clean.shape)

    def _corrupted(self, picture: Any) -> Any:
        content = crc32(picture.tobytes())
        number = [*_KINDS, *EXTRA].index(self.kind)
        np.random.seed([self.seed % 2**32, number, self.severity, content])
        colour = picture.repeat(3 // picture.shape[2], 2)
        if self.side != 224:
            corrupted = small_corruptions.corrupted(colour, self.kind, self.severity, self.side)
        else:
            seed_option = {"seed": np.random.randint(2**31)} if self.kind in _SEEDED_APART else {}
            corrupted = imagecorruptions.corrupt(colour, self.severity, self.kind, **seed_option)
        return corrupted[..., 1:2] if picture.shape[2] == 1 else corrupted
