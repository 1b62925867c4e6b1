"""Checks on corrections."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.correction import Correction, Corrector
from selfhealing.testing import toys

_STATISTICS = 7
_SHAPES = ((3, 64, 64), (3, 37, 150), (1, 9, 12))
"""Colour and grey, in the size of the fit and in others."""


def check_correction(correction: Any) -> Iterator[str]:
    toys.expect(correction, Correction)
    for shape in _SHAPES:
        corrector = correction.corrector(shape[0], _STATISTICS)
        if not isinstance(corrector, Corrector):
            yield "Its `corrector` must return a selfhealing.api.correction.Corrector."
            return
        corrector.fit(torch.rand(8, shape[0], 64, 64))
        for weight in corrector.parameters():  # as it is, it may pass by doing nothing
            weight.data += 0.02 * torch.randn_like(weight)
        restored = correction.corrector(shape[0], _STATISTICS)
        restored.load_state_dict(corrector.state_dict())
        pictures = torch.rand(3, *shape).cumsum(3) / shape[2]
        pictures[0] = 0.5
        if problem := _problem(corrector.eval(), restored.eval(), pictures):
            yield f"On pictures of shape {shape}, {problem}"
            return


def _problem(corrector: Corrector, restored: Corrector, pictures: Tensor) -> str | None:
    errors, given = 2 * torch.randn(len(pictures), _STATISTICS), pictures.clone().requires_grad_()
    with torch.enable_grad():
        corrected = corrector(given, errors)
        if corrected.shape != pictures.shape or not corrected.isfinite().all():
            return "it must return finite values of that shape, for a flat picture too."
        if not corrected.requires_grad:
            return "it gives no gradient, which attacks and later corrections need."
        if not torch.autograd.grad(corrected.square().sum(), given)[0].isfinite().all():
            return "its gradient is NaN or infinite: add a small number under each root."
    alone = torch.cat([*map(corrector, pictures.split(1), errors.split(1))])
    if not torch.allclose(corrected, alone, atol=1e-3):
        return "a result depends on its batch mates, or is random."
    if not torch.allclose(corrected, restored(pictures, errors), atol=1e-5):
        return "it acts differently once saved and loaded: keep what it learns in buffers."
    return None
