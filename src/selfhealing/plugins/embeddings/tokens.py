"""Tucker's token mode, for texts of any length."""

import torch
from torch import Tensor
from torch.nn import functional

from selfhealing.api.control import PositionProjection, Site, real_positions
from selfhealing.plugins.embeddings.pca import Subspace


class TokenGram:
    """Inner products between token positions, over the texts that reach both."""

    def __init__(self, longest: int) -> None:
        self._gram = torch.zeros(longest, longest, dtype=torch.float64)
        self._counts = torch.zeros(longest, dtype=torch.float64)

    def update(self, state: Tensor) -> None:
        values = state[:, : len(self._gram)].cpu().double()
        length = values.shape[1]
        self._gram[:length, :length] += (values @ values.mT).sum(0)
        self._counts[:length] += len(state)

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Return the eigenvalues and eigenvectors, the largest first.

        Each position is scaled by the number of texts that reach it, or the rare late positions
        would be the first to go.
        """
        seen = int((self._counts > 0).sum())
        scale = self._counts[:seen].rsqrt()
        values, vectors = torch.linalg.eigh(self._gram[:seen, :seen] * scale * scale[:, None])
        return values.flip(0).clamp(min=0), vectors.flip(1)


class TokenSubspace(Subspace, PositionProjection):
    """The feature subspace, then one across tokens. Tokens past the longest fitted text pass."""

    tokens: Tensor

    def __init__(self, site: Site, mean: Tensor, basis: Tensor, tokens: Tensor) -> None:
        super().__init__(site, mean, basis)
        self.register_buffer("tokens", tokens.contiguous())

    @property
    def idle(self) -> bool:
        return super().idle and self.tokens.shape[1] == len(self.tokens)

    def across(self, state: Tensor) -> Tensor:
        real, fitted_length = real_positions(state), len(self.tokens)
        # Padding and tokens past the fitted length index an added row of zeros, and are kept.
        positions = (real.cumsum(1) - 1).where(real, fitted_length).clamp(max=fitted_length)
        basis = functional.pad(self.tokens, (0, 0, 0, 1))[positions]
        return torch.where(
            (positions < fitted_length)[..., None], basis @ (basis.mT @ state), state
        )

    def forward(self, state: Tensor) -> Tensor:
        return self.across(super().forward(state))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, and {self.tokens.shape[1]} of {len(self.tokens)} tokens"
