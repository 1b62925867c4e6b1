"""Attacks, which propose inputs, and corruptions, which ignore the model."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl


@hookimpl
def register_attacks() -> Iterator[Ref]:
    yield Ref("cascade", f"{__name__}.cascade:Cascade", "The default: effort goes to near misses")
    yield Ref("pgd", f"{__name__}.pgd:PGD", "Projected gradient ascent on cross-entropy")
    yield Ref("apgd", f"{__name__}.apgd:APGD", "Auto-PGD: cross-entropy, then targeted margins")
    yield Ref("fmn", f"{__name__}.fmn:FMN", "The smallest perturbation that fools the model")
    yield Ref("square", f"{__name__}.square:Square", "Random search on scores alone")
    yield Ref(
        "autoattack",
        f"{__name__}.autoattack:AutoAttack",
        "Croce and Hein's ensemble, from pyautoattack",
        needs=("pyautoattack",),
        install=extra("autoattack"),
    )


@hookimpl
def register_corruptions() -> Iterator[Ref]:
    yield Ref("gaussian-noise", f"{__name__}.corruptions:GaussianNoise", "Noise on every value")
    yield Ref("blur", f"{__name__}.corruptions:Blur", "A Gaussian blur")
