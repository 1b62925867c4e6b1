"""The dissertation's control of a language model, towards subspaces of clean tokens.

`heal` fits it if you give `method="subspace"`, a `preset`, `sites`, an `embedding`, a `controller`
or `tune`, and no threat. The texts may also be tokenized batches.

The sites are the embeddings' output and every block; of an encoder-decoder, the
encoder's.

Each site has three subspaces, fitted on the real tokens of texts that the model gets right: for the
state, for the sum of the states so far, and for the change from the previous one. Each token is
controlled alone, so padding and length change nothing, and a decoder stays causal. It works on
vision transformers too.

- `preset = "paper-pid"`: Gains 0.5, 0 and 0.5, and 99% of the summed singular values. `controller =
  { ki = 0.5 }` adds to it.
- `preset = "author-pid"`: The system in the author's code: 99% of the squared singular values, no
  centring, the mean of the projections, and `sites = ["word-embeddings", "early-blocks"]`. Those
  are the blocks that he controls in a model of that type and depth, or else the first four.
- No preset: As `paper-pid`, but a larger share if held-out accuracy would fall by more than
  `max_drop`. It warns you if that keeps every dimension.
- `controller = { name = "pid", form = "printed" }`: Proposition 4.2.2 as printed, which drops s and
  p. `"averaged"` also scales each site's gains to sum to 1.
- `tune = true`: One pass of coordinate search over the share, the gains and c, on held-out training
  texts, within `max_drop`.

`tune` goes by oblivious accuracy, since an adaptive attack for each setting would cost too much. So
it can raise `oblivious` and leave `robust` where it was.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import Site
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Embeddings, Fitting
from selfhealing.api.text import STATE_ARGUMENTS
from selfhealing.plugins.subspace.method import Subspaces, with_cost_stated
from selfhealing.plugins.subspace.tuning import tuned

_LEAST_SHARE = 0.99
"""Unless it tunes, `heal` keeps at least this share. Thin complements make control cheap."""


class TextSubspaces(Subspaces):
    """The dissertation's PID control of each token, towards subspaces of clean tokens."""

    arguments: ClassVar[frozenset[str]] = frozenset({"tune"})
    how_to_ask: ClassVar[str] = "give no threat, and a preset, an embedding or a controller"

    @classmethod
    def serves(cls, modality: str) -> bool:
        return modality == "texts"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        return "threat" not in given and not STATE_ARGUMENTS.isdisjoint(given)

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        embedding = {"name": "tucker", "measure": "singular-values"}
        return {"embedding": embedding, "controller": "pid", **given}

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        """Tuning runs an attack, whose work isn't known beforehand."""
        return None if fitting.settings.tune else super().cost(fitting, sites)

    def sized(self, fitting: Fitting, embeddings: Embeddings, held: HeldOut) -> ClosedLoop:
        if fitting.settings.tune is None:
            return embeddings.smallest(held, _LEAST_SHARE)
        return with_cost_stated(fitting, tuned(fitting, embeddings, held), held)
