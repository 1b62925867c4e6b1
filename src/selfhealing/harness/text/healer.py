"""How a language model is healed.

Without a threat, `heal` fits the dissertation's controller on clean texts, which may also be
tokenized batches. The sites are the embeddings' output and every block; of an encoder-decoder, the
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

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from os import PathLike, fspath
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from selfhealing._internal.models.prepared import config_of
from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import build, name_of
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing.api.control import Learnable, Site
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError, NotInstalledError, brief
from selfhealing.api.hooks import extra
from selfhealing.api.reader import Reader, Tokens, probe_ids
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.text import TextSource, TextTrainer
from selfhealing.harness.healing.clean import CleanFit
from selfhealing.harness.healing.healed import Healed, OuterControl
from selfhealing.harness.healing.healer import FittingData, Healer
from selfhealing.harness.healing.held_out import HeldOut
from selfhealing.harness.healing.settings import HealSettings
from selfhealing.harness.inputs.labels import check_order
from selfhealing.harness.inputs.shorthands import data_table
from selfhealing.harness.inputs.texts import reader_of
from selfhealing.harness.text.learning import fitted_to_attacks
from selfhealing.harness.text.reading import matched_texts, texts_or_tokens
from selfhealing.harness.text.sites import text_sites
from selfhealing.harness.text.tuning import tuned
from selfhealing.harness.text.word_control import WordControl

_TRAINER = "attack-rounds"
_CORRECTION = {"name": "residual", "hidden": 32}
"""So narrow that it adds about 1% to the work of a model of BERT's width."""
_LEAST_SHARE = 0.99
"""Unless it tunes, `heal` keeps at least this share. Thin complements make control cheap."""
_SORTED_AT_ONCE = 8192
"""Texts are batched by length within this many."""
_SCALE_SAMPLES = 128
"""Texts whose states set the scale of a learned correction."""
_FEWEST_TEXTS = 4
_ALLOWANCE = Allowance(0.02)
"""Mending words costs little, so the wide allowance of a threat to tensors isn't needed."""
_GRAPH_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class TextHealer(Healer):
    """A batch is a list of texts or, if the user gave those, of their tokens."""

    tokenizer: Any
    held_share: ClassVar[float] = 0.2

    def completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        self.refuse(settings, "smoothing", "batch_size", "disturbances", "task")
        if "threat" not in settings:
            if settings.keys() & {"trainer", "minutes"}:
                raise InputError("trainer and minutes are for fitting against a threat: give one")
            embedding = {"name": "tucker", "measure": "singular-values"}
            return {"embedding": embedding, "controller": "pid", **settings}
        if "tune" in settings:
            raise InputError("tune is for subspaces of clean states: give it or a threat")
        threat, trainer = self.modality.threat(settings["threat"]), settings.get("trainer", {})
        if not threat.attacks:
            raise InputError("a fixed set of texts is no threat to fit against: name an attack")
        table = {"name": trainer} if isinstance(trainer, str) else trainer
        if isinstance(table, Mapping) and table.get("name", _TRAINER) == _TRAINER:
            own = {"attack": list(threat.attacks), "minutes": settings.get("minutes")}
            trainer = {"name": _TRAINER, **own, **table}
        own = {"threat": threat, "trainer": trainer}
        return {"embedding": _CORRECTION, "controller": "learned", **settings, **own}

    def check(self, settings: HealSettings) -> None:
        if isinstance(settings.embedding, Learnable):
            raise InputError("texts take the pca or tucker embedding, or residual with a threat")
        if (trainer := settings.trainer) is None:
            return
        if find_spec("lemminflect") is None:
            raise NotInstalledError(f"fitting against a threat needs lemminflect: {extra('text')}")
        name, own = name_of("trainer", trainer), getattr(trainer, "attack", None)
        if not isinstance(trainer, TextTrainer) or own is None:
            raise InputError(f"the trainer {name} attacks no texts, so it would ignore the threat")
        attacks = [build("attack", each) for each in (own if isinstance(own, list) else [own])]
        if attacks != list(settings.threat.attacks):
            raise InputError(f"the trainer {name} has an attack of its own: give it as the threat")
        if settings.minutes not in (None, getattr(trainer, "minutes", None)):
            raise InputError(f"minutes is for the trainer {_TRAINER}, where that has none itself")

    def read(self, data: Any, model: nn.Module, settings: HealSettings) -> FittingData:
        names = Reader(model, None).names
        if getattr(config_of(model), "problem_type", None) == "regression":
            raise InputError("this language model is a regressor, and only classifiers are healed")
        if isinstance(data, str | PathLike):
            source = build("dataset", data_table(fspath(data)), TextSource)
            data = matched_texts(source.texts(), names).train
        items, labels = texts_or_tokens(data, names)
        if not items:
            raise InputError("the data has no texts to fit on")
        if isinstance(items[0], Mapping) and (settings.threat or settings.tune):
            raise InputError("attacks need the texts themselves, and these are tokenized")
        if settings.threat and len(items) < _FEWEST_TEXTS:
            raise InputError("too few texts to fit against a threat: give more")

        def stream() -> Iterator[AnyBatch]:
            for start in range(0, len(items), _SORTED_AT_ONCE):
                rows = slice(start, start + _SORTED_AT_ONCE)
                yield items[rows], None if labels is None else labels[rows]

        samples = None if labels is None else Samples.of(Listed(items), labels)
        return FittingData(stream, partial(self.scorer, model), samples)

    def reader(self, model: nn.Module, batch: Sequence[Any]) -> tuple[Reader, Sequence[Tokens]]:
        """The model with its tokenizer, if `batch` needs that, and the batch's tokens."""
        if isinstance(batch[0], Mapping):
            return Reader(model, self.tokenizer), batch
        reader = reader_of(model, self.tokenizer)
        return reader, reader.encode(batch)

    def arguments(self, model: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        reader, rows = self.reader(model, batch)
        return [], reader.collate(rows)

    def scorer(self, model: nn.Module, batch: Any) -> Callable[[Any], Tensor]:
        return lambda some: Reader.scores(*self.reader(model, some))

    def sites(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[list[Site], HealSettings]:
        _register_with_pipelines()
        rows = (row for batch, _ in data.batches() for row in self.reader(model, batch)[1])
        longest = max(len(row["input_ids"]) for row in rows)
        return text_sites(model, settings.sites, longest), settings

    def clean_batches(
        self, model: nn.Module, data: FittingData, settings: HealSettings, seed: int
    ) -> Iterator[AnyBatch]:
        if not settings.embedding.sized:
            return data.batches()
        return data.samples.split(_SCALE_SAMPLES, seed)[0].batches(_SCALE_SAMPLES)

    def absorb(self, fit: CleanFit, batches: Iterator[AnyBatch]) -> None:
        """Only texts that the model gets right count. Those of equal length go together."""
        predictions, given = list[Tensor](), list[Tensor]()
        for batch, labels in batches:
            reader, rows = self.reader(fit.model, batch)
            for group in track(list(reader.batches(rows, padded=False)), "Fitting subspaces"):
                states, output = fit.embeddings.states(fit.system.rollout([rows[n] for n in group]))
                if labels is not None:
                    predictions.append(class_scores(output).argmax(1).cpu())
                    given.append(labels[group])
                    states = [state[predictions[-1] == given[-1]] for state in states]
                if len(states[0]):
                    fit.embeddings.absorb(states)
        if given:
            check_order(torch.cat(predictions), torch.cat(given), reader.names)
            if not (torch.cat(predictions) == torch.cat(given)).any():
                raise InputError("the model gets no training text right: there is nothing to fit")

    def sized(self, fit: CleanFit, held: HeldOut) -> Healed:
        if fit.settings.tune is None:
            return fit.smallest(held, _LEAST_SHARE)
        return tuned(fit, reader_of(fit.model, self.tokenizer), held)

    def learn(
        self, healed: Healed, data: FittingData, held: HeldOut, settings: HealSettings
    ) -> Healed:
        reader = reader_of(healed.model, self.tokenizer)
        return fitted_to_attacks(
            healed, reader, data.samples, held, settings, self.allowance(settings)
        )

    def allowance(self, settings: HealSettings) -> Allowance:
        return settings.allowance(_ALLOWANCE)

    def outer_control(self, healed: Healed, stored: Mapping[str, Tensor]) -> OuterControl | None:
        _register_with_pipelines()
        return WordControl.restored(stored)

    def probe(self, model: nn.Module, input_shape: Sequence[int] | None) -> Any:
        ids = probe_ids(model, 8)
        return model(input_ids=ids, attention_mask=torch.ones_like(ids))

    def states(self, healed: Healed, batch: Any, controlled: bool) -> list[Tensor]:
        """An attack changes the number of tokens, so each text's state is its mean over them."""
        reader, rows = self.reader(healed.model, batch)
        groups = list(reader.batches(rows, padded=False))
        traced = [healed.states(reader.collate([rows[r] for r in g]), controlled) for g in groups]
        back = torch.tensor([row for group in groups for row in group]).argsort()
        return [torch.cat([s.mean(1) for s in site])[back] for site in zip(*traced, strict=True)]

    def graph(self, model: nn.Module, example: Any) -> tuple[nn.Module, dict[str, Tensor], int]:
        if not isinstance(example, Mapping) or "input_ids" not in example:
            raise InputError("a language model takes tokenizer(texts, padding=True) as the example")
        try:
            given = (key for key in _GRAPH_INPUTS if key in example)
            found = {key: torch.atleast_2d(torch.as_tensor(example[key])) for key in given}
        except (TypeError, ValueError) as error:
            raise InputError(f"the example's texts need padding=True: {brief(error)}") from None
        found.setdefault("attention_mask", torch.ones_like(found["input_ids"]))
        inputs = {key: found[key].to(placement(model)[0]) for key in _GRAPH_INPUTS if key in found}
        return _TokenInputs(model), inputs, 2


class _TokenInputs(nn.Module):
    """The exporter needs each argument by name."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.healed = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Any:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.healed(input_ids=input_ids, attention_mask=attention_mask, **types)


def _register_with_pipelines() -> None:
    """A pipeline warns of any class that isn't registered as a sequence classifier."""
    if "transformers" in sys.modules:
        _register()


@cache
def _register() -> None:
    from transformers import AutoModelForSequenceClassification, PretrainedConfig

    config = type("HealedConfig", (PretrainedConfig,), {"__module__": __name__})
    AutoModelForSequenceClassification.register(config, Healed)
