"""How a language model and its texts are read for healing."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from os import PathLike, fspath
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from selfhealing._internal.language.sentences import (
    SENTENCE_EMBEDDING,
    can_generate,
    is_embedding,
    run_on_tokens,
    sentence_transformer_in,
    sentence_vectors,
    token_arguments,
)
from selfhealing._internal.models.prepared import config_of
from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.batches import AnyBatch
from selfhealing.api.control import Learnable, Site
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError, brief
from selfhealing.api.fitting_data import FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.reader import Reader, Tokens, probe_ids
from selfhealing.api.scores import class_scores, placement
from selfhealing.api.tasks.embedding import Embedding
from selfhealing.api.tasks.next_tokens import NextTokens
from selfhealing.api.text import Texts, TextSource
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import Healer
from selfhealing.harness.healing.site_fits import SiteFits
from selfhealing.harness.inputs.labels import check_order
from selfhealing.harness.inputs.shorthands import data_table
from selfhealing.harness.inputs.texts import reader_of
from selfhealing.harness.text.reading import matched_texts, texts_or_tokens, with_raw_labels
from selfhealing.harness.text.sites import run_on_ids, text_sites, weighted_text_names
from selfhealing.harness.text.windows import windows

_SORTED_AT_ONCE = 8192
"""Texts are batched by length within this many."""
_FEWEST_TEXTS = 4
"""Two to train on, and two to hold out."""
_SPREAD_TEXTS = 64
"""The mean distance between two texts' vectors is measured on this many."""
_GRAPH_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class TextHealer(Healer):
    """A batch is a list of texts or, if the user gave those, of their tokens."""

    tokenizer: Any
    embeds: bool = False
    """Whether the model gives each text a vector, and no class scores."""
    generates: bool = False
    """Whether it predicts each next token, and so is healed on windows of the texts."""
    _published: dict[str, Any] = field(default_factory=dict, compare=False)
    """The tokenizer that was found if none was given, since loading it takes a second."""
    held_share: ClassVar[float] = 0.2

    def __post_init__(self) -> None:
        _register_with_pipelines()

    def completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("method") in ("subspace", {"name": "subspace"}):
            settings = {**settings, "method": "text-subspace"}
        return super().completed(settings)

    def check(self, settings: HealSettings) -> None:
        if isinstance(settings.embedding, Learnable):
            raise InputError("texts take the pca or tucker embedding, or residual with a threat")
        super().check(settings)

    def read(self, data: Any, model: nn.Module, settings: HealSettings) -> FittingData:
        names = Reader(model, None).names
        if getattr(config_of(model), "problem_type", None) == "regression":
            raise InputError("this language model is a regressor, and only classifiers are healed")
        generates = self._generates(model, settings)
        has_classes = not (generates or self._embeds(model, settings))
        if isinstance(data, str | PathLike):
            splits = build("dataset", data_table(fspath(data)), TextSource).texts()
            data = matched_texts(splits, names).train if has_classes else splits.train
        items, labels = (
            texts_or_tokens(data, names) if has_classes else _unlabelled(data, generates)
        )
        if not items:
            raise InputError("the data has no texts to fit on")
        if generates:  # its tokens are their own labels, so each window has a label that is unused
            is_tokenized = isinstance(items[0], Mapping)
            items = windows(Reader(model, None) if is_tokenized else self.reader(model), items)
            labels = torch.zeros(len(items))
        if isinstance(items[0], Mapping) and (settings.threat or settings.tune):
            raise InputError("attacks need the texts themselves, and these are tokenized")
        if settings.threat and len(items) < _FEWEST_TEXTS:
            raise InputError("too few texts to fit against a threat: give more")

        def stream() -> Iterator[AnyBatch]:
            for start in range(0, len(items), _SORTED_AT_ONCE):
                rows = slice(start, start + _SORTED_AT_ONCE)
                yield items[rows], None if labels is None else labels[rows]

        samples = None if labels is None else Samples.of(Listed(items), labels)
        read = FittingData(stream, partial(self.scorer, model), samples)
        read.size = len(items)
        return read

    def _embeds(self, model: nn.Module, settings: HealSettings) -> bool:
        """Return whether `model` is to be healed as a sentence embedding model."""
        if settings.method.takes_any_model:
            return is_embedding(self.probe(model, None))
        if sentence_transformer_in(model) is not None:
            raise InputError("a SentenceTransformer is healed by the default method alone")
        return False

    def _generates(self, model: nn.Module, settings: HealSettings) -> bool:
        """Return whether `model` is to be healed as one that predicts each next token."""
        if "reference" not in settings.method.arguments or not can_generate(model):
            return False
        if getattr(config_of(model), "is_encoder_decoder", False):
            raise InputError("of models that generate text, only a decoder alone can be healed")
        return True

    def for_task(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[Healer, FittingData]:
        if self._generates(model, settings):
            super().for_task(model, data, settings)  # which refuses a named task
            healer = replace(self, generates=True)
            return healer, data.for_task(NextTokens(), partial(healer.scorer, model))
        if not self._embeds(model, settings):
            return super().for_task(model, data, settings)
        healer = replace(self, embeds=True)
        sample = data.example[:: max(1, len(data.example) // _SPREAD_TEXTS)][:_SPREAD_TEXTS]
        task = Embedding().fitted_to(healer.scorer(model, sample)(sample))
        return healer, data.for_task(task, partial(healer.scorer, model))

    def reader(self, model: nn.Module) -> Reader:
        reader = reader_of(model, self._published.get("tokenizer", self.tokenizer))
        if self.tokenizer is None:
            self._published["tokenizer"] = reader.plain_tokenizer
        return replace(reader, embeds=self.embeds, generates=self.generates)

    def _encoded(self, model: nn.Module, batch: Sequence[Any]) -> tuple[Reader, Sequence[Tokens]]:
        """Return the model with its tokenizer, if `batch` needs that, and the batch's tokens."""
        if isinstance(batch[0], Mapping):
            return Reader(model, self.tokenizer, None, self.embeds, self.generates), batch
        reader = self.reader(model)
        return reader, reader.encode(batch)

    def arguments(self, model: nn.Module, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        reader, rows = self._encoded(model, batch)
        no_cache = {"use_cache": False} if self.generates else {}
        return token_arguments(model, reader.collate(rows) | no_cache)

    def output(self, model: nn.Module, batch: Any) -> Any:
        """Of an embedding model, return the vectors alone, so that padding counts for nothing."""
        if not self.embeds:
            return super().output(model, batch)
        reader, rows = self._encoded(model, batch)
        output = run_on_tokens(model, tokens := reader.collate(rows))
        vectors = {
            name: part
            for name, part in output.items()
            if isinstance(part, Tensor) and part.ndim == 2 and part.is_floating_point()
        }
        return vectors | {SENTENCE_EMBEDDING: sentence_vectors(output, tokens["attention_mask"])}

    def scorer(self, model: nn.Module, batch: Any) -> Callable[[Any], Tensor]:
        return lambda some: Reader.scores(*self._encoded(model, some))

    def scores_in(self, model: nn.Module, batch: Any, output: Any) -> Tensor:
        reader, rows = self._encoded(model, batch)
        return reader.scores_in(reader.collate(rows), output)

    def weighted_names(self, model: nn.Module, example: Any) -> list[str]:
        return weighted_text_names(model)

    def sites(
        self, model: nn.Module, data: FittingData, settings: HealSettings
    ) -> tuple[list[Site], HealSettings]:
        rows = (row for batch, _ in data.batches() for row in self._encoded(model, batch)[1])
        longest = max(len(row["input_ids"]) for row in rows)
        return text_sites(model, settings.sites, longest), settings

    def absorb(self, model: nn.Module, fits: SiteFits, batches: Iterable[AnyBatch]) -> None:
        """Only texts that the model gets right count. Those of equal length go together."""
        predictions, known = list[Tensor](), list[Tensor]()
        for batch, labels in batches:
            reader, rows = self._encoded(model, batch)
            for group in track(list(reader.batches(rows, padded=False)), "Fitting subspaces"):
                rollout = self.rollout(model, fits.sites, [rows[row] for row in group])
                states, output = rollout.uncontrolled()
                if labels is not None:
                    predictions.append(class_scores(output).argmax(1).cpu())
                    known.append(labels[group])
                    states = [state[predictions[-1] == known[-1]] for state in states]
                if len(states[0]):
                    fits.absorb(states)
        if known:
            check_order(torch.cat(predictions), torch.cat(known), reader.names)
            if not (torch.cat(predictions) == torch.cat(known)).any():
                raise InputError("the model gets no training text right: there is nothing to fit")

    def probe(self, model: nn.Module, input_shape: Sequence[int] | None) -> Any:
        output = run_on_ids(model, probe_ids(model, 8))
        if sentence_transformer_in(model) is None:
            return output
        return {SENTENCE_EMBEDDING: output[SENTENCE_EMBEDDING]}  # it returns its inputs as well

    def states(self, healed: Healed, batch: Any, controlled: bool) -> list[Tensor]:
        """An attack changes the number of tokens, so each text's state is its mean over them."""
        reader, rows = self._encoded(healed.model, batch)
        groups = list(reader.batches(rows, padded=False))
        batches = (reader.collate([rows[row] for row in group]) for group in groups)
        by_site = zip(*(healed.states(tokens, controlled) for tokens in batches), strict=True)
        first_order = torch.tensor([row for group in groups for row in group]).argsort()
        return [torch.cat([state.mean(1) for state in site])[first_order] for site in by_site]

    def graph(self, model: nn.Module, example: Any) -> tuple[nn.Module, dict[str, Tensor], int]:
        if not isinstance(example, Mapping) or "input_ids" not in example:
            raise InputError("a language model takes tokenizer(texts, padding=True) as the example")
        try:
            given = (key for key in _GRAPH_INPUTS if key in example)
            tensors = {key: torch.atleast_2d(torch.as_tensor(example[key])) for key in given}
        except (TypeError, ValueError) as error:
            raise InputError(f"the example's texts need padding=True: {brief(error)}") from None
        tensors.setdefault("attention_mask", torch.ones_like(tensors["input_ids"]))
        device = placement(model)[0]
        inputs = {key: tensors[key].to(device) for key in _GRAPH_INPUTS if key in tensors}
        return _TokenInputs(model), inputs, 2


def _unlabelled(data: Any, generates: bool) -> tuple[Sequence[Any], Tensor | None]:
    """Return the texts for a model without classes. A data set's own labels are passed over."""
    items, labels = with_raw_labels(data)
    are_tokens = generates and labels is not None and isinstance(items[0], Mapping)
    if labels is not None and not (isinstance(data, Texts | Samples) or are_tokens):
        raise InputError(
            f"the model returns {'next tokens' if generates else 'vectors'} and no class scores: "
            "give the texts without labels, or load it with its head, as with "
            "AutoModelForSequenceClassification"
        )
    return items, None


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
