"""A causal language model as a classifier, by the word that it would write next.

A class's score is the logit of its word's first token, so those tokens must differ. The word is
tokenized together with the template. A space comes between them after a word or a mark such as `:`,
and none after `"`, `(`, `=` or a new line. A pair takes `{premise}` and `{hypothesis}`. `chat =
true` puts the template into the model's chat format, with any thinking block closed. A classifier
with a head takes a `template` too. Attacks never change the template, and a long text is cut
without loss to it. Braces and special tokens' names in a text stay text.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from selfhealing._internal.language.prompt import Prompt
from selfhealing.api.errors import InputError


class LabelWords(nn.Module):
    """A class's score is the logit of its word's first token, at the end of the prompt."""

    main_input_name = "input_ids"
    label_ids: Tensor

    def __init__(self, network: Any, tokenizer: Any, template: str, labels: Sequence[str]) -> None:
        super().__init__()
        self.network, self.prompt = network, Prompt(tokenizer, template, closed=False)
        self.config = deepcopy(network.config)
        self.config.id2label = dict(enumerate(labels))
        self.config.pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id or 0
        if len(labels) < 2:
            raise InputError("`labels` needs a word for each of two or more classes")
        ids = self.prompt.leading_to(labels)
        for word, own in zip(labels, ids, strict=True):
            if own == tokenizer.unk_token_id or ids.count(own) > 1:
                raise InputError(f"the label {word!r} starts with no token of its own: use another")
        self.register_buffer("label_ids", torch.tensor(ids))

    def get_input_embeddings(self) -> Any:
        return self.network.get_input_embeddings()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Any:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        last = mask.cumsum(1).argmax(1)

        def keep_last(_module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            """Scoring the whole vocabulary at every position would take most of the memory."""
            return args[0][torch.arange(len(last), device=last.device), last][:, None]

        with self.network.get_output_embeddings().register_forward_pre_hook(keep_last):
            logits = self.network(input_ids=input_ids, attention_mask=mask, use_cache=False).logits
        return SequenceClassifierOutput(logits=logits[:, 0, self.label_ids])
