"""A Hugging Face text classifier, with or without a LoRA adapter."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import extra
from selfhealing.api.reader import Reader
from selfhealing.plugins.models.huggingface import HubName, OnHub


class LanguageModel(OnHub):
    """An encoder or a decoder. One without a trained head gets a new one, and needs a trainer."""

    adapter: HubName | None = None
    """A peft adapter's name or folder. It is merged into the weights."""
    labels: tuple[str, ...] | None = None
    """The name of each of its outputs, if its own are LABEL_0 and so on."""

    def reader(self, classes: Sequence[str], training: bool) -> Reader:
        try:
            network, missing = self._network()
            if missing:
                numbered = all(name.isdecimal() for name in classes)
                names = [str(n) for n in range(1 + max(map(int, classes)))] if numbered else classes
                network, _ = self._network(id2label=dict(enumerate(self.labels or names)))
            tokenizer = AutoTokenizer.from_pretrained(
                self.id, revision=self.revision, trust_remote_code=False
            )
            if self.adapter is not None:
                network = self._adapted(network)
        except (OSError, ValueError, ImportError, RuntimeError, TypeError) as error:
            raise InputError(f"cannot load the model {self.id!r}: {brief(error)}") from None
        if missing and not training and self.adapter is None:
            raise InputError(f'{self.id} has no trained {missing[0]}: add trainer = "lora"')
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"{self.id} has no tokenizer: save it into the same folder")
        config = network.config
        if self.labels is not None:
            if len(self.labels) != config.num_labels:
                raise InputError(
                    f"{self.id} has {config.num_labels} outputs, not {len(self.labels)}"
                )
            config.id2label = dict(enumerate(self.labels))
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.eos_token_id
        config.use_cache = False
        return Reader(network, tokenizer)

    def _network(self, **options: Any) -> tuple[Any, list[str]]:
        network, loading = AutoModelForSequenceClassification.from_pretrained(
            self.id,
            revision=self.revision,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
        return network.float(), sorted(loading["missing_keys"])

    def _adapted(self, network: Any) -> Any:
        if find_spec("peft") is None:
            raise InputError(f"an adapter needs peft: {extra('text')}")
        from peft import PeftModel

        return PeftModel.from_pretrained(network, str(self.adapter)).merge_and_unload()
