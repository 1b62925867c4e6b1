"""A Hugging Face text classifier, with or without a LoRA adapter."""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from selfhealing._internal.language.prompt import Prompt
from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import extra
from selfhealing.api.reader import Reader
from selfhealing.plugins.models.huggingface import HubName, OnHub
from selfhealing.plugins.models.label_words import LabelWords

_OR_WORDS = " or, for a causal language model, `labels` and a `template`"


class LanguageModel(OnHub):
    """An encoder or a decoder. One without a trained head gets a new one, and needs a trainer.

    Labels are matched to the model's by name, whatever their case or closing mark. If its own are
    `LABEL_0` and so on, name them with `model = { name = "...", labels = [...] }`. Bare numbers are
    taken as they are, but refused if they put the model near chance while another order doesn't.
    The message gives that order.
    """

    adapter: HubName | None = None
    """A peft adapter's name or folder. It is merged into the weights."""
    labels: tuple[str, ...] | None = None
    """The name of each of its outputs, if its own are LABEL_0 and so on. With a template
    and a causal language model: the word that it answers with for each class."""
    template: str | None = None
    """Fixed text around `{text}`, or around `{premise}` and `{hypothesis}`."""
    chat: bool = False
    """Whether to put the template into the model's own chat format, as the user's turn."""

    def load(self) -> nn.Module:
        """The trained model, which carries its template if it has one."""
        return self.reader(self.labels or ("0", "1"), training=False).model

    def reader(self, classes: Sequence[str], training: bool) -> Reader:
        source: dict[str, Any] = {"revision": self.revision, "trust_remote_code": False}
        try:
            if self.template is not None and self._is_causal(source):
                return self._prompted(self.template, classes, source)
            if self.chat:
                raise InputError("chat needs a causal language model and a template: remove `chat`")
            network, missing = self._network()
            if missing:
                numbered = all(name.isdecimal() for name in classes)
                names = [str(n) for n in range(1 + max(map(int, classes)))] if numbered else classes
                network, _ = self._network(id2label=dict(enumerate(self.labels or names)))
            tokenizer = AutoTokenizer.from_pretrained(self.id, **source)
            if self.adapter is not None:
                network = self._adapted(network)
        except InputError:
            raise
        except (OSError, ValueError, ImportError, RuntimeError, TypeError) as error:
            raise InputError(f"cannot load the model {self.id!r}: {brief(error)}") from None
        if missing and not training and self.adapter is None:
            raise InputError(
                f'{self.id} has no trained {missing[0]}: add trainer = "lora"' + _OR_WORDS
            )
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"{self.id} has no tokenizer: save it into the same folder")
        return self._labelled(network, tokenizer)

    def _labelled(self, network: Any, tokenizer: Any) -> Reader:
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
        if self.template is not None:
            network.prompt = tokenizer = Prompt(tokenizer, self.template)
        return Reader(network, tokenizer)

    def _is_causal(self, source: dict[str, Any]) -> bool:
        config = AutoConfig.from_pretrained(self.id, **source)
        # A model that also takes pictures, as Gemma 3 does, has another ending to its name.
        endings = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        writes = any(kind.endswith(endings) for kind in config.architectures or ())
        return writes and not config.is_encoder_decoder

    def _prompted(self, template: str, classes: Sequence[str], source: dict[str, Any]) -> Reader:
        load: Any = AutoModelForCausalLM.from_pretrained
        network, loading = load(self.id, output_loading_info=True, **source)
        if loading["missing_keys"]:
            raise InputError(f"{self.id} has no trained {min(loading['missing_keys'])}")
        tokenizer = AutoTokenizer.from_pretrained(self.id, **source)
        if self.adapter is not None:
            network = self._adapted(network)
        if self.chat:
            template = _as_chat(tokenizer, template)
        model = LabelWords(network.float(), tokenizer, template, self.labels or classes)
        return Reader(model.eval(), model.prompt)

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


def _as_chat(tokenizer: Any, template: str) -> str:
    """`template` as the user's turn, with the assistant's answer begun."""
    if not tokenizer.chat_template:
        raise InputError("this model has no chat format: remove `chat`")
    turns = [{"role": "user", "content": "\0"}]
    whole = tokenizer.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    if opened := re.search(r"<(think\w*|thought|reasoning)>\s*$", whole):
        whole += f"\n</{opened[1]}>\n\n"
    return str(whole).replace("{", "{{").replace("}", "}}").replace("\0", template)
