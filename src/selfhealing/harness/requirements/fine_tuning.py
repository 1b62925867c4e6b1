"""`train` on a language model: fine-tuning, with the accuracy on held-out texts."""

from typing import Any

from torch import nn

from selfhealing.api.errors import InputError
from selfhealing.api.reader import Reader
from selfhealing.api.scores import task_loss
from selfhealing.api.text import Texts, TextTrainer
from selfhealing.harness.core.stats import Share
from selfhealing.harness.inputs.texts import labelled_texts, reader_of
from selfhealing.harness.requirements.held_out import USUAL_SHARE, checked_share
from selfhealing.harness.requirements.result import Trained
from selfhealing.harness.requirements.verdicts.means import mean_interval


def fine_tuned(
    trainer: TextTrainer, model: nn.Module, tokenizer: Any, data: Any, held_out: Any, seed: int
) -> Trained:
    reader = reader_of(model, tokenizer)
    texts = _texts(data, reader)
    if held_out is None or isinstance(held_out, str | int | float):
        share = checked_share(USUAL_SHARE if held_out == "auto" else held_out or 0)
        other, texts = texts.split(int(share * len(texts)), seed)
    else:
        other = _texts(held_out, reader)
    trainer.train(reader, texts)
    model.eval()
    losses, accuracy = {}, {}
    for name, part in {"train": texts, "held_out": other}.items():
        if len(part):
            scores = reader.scores(reader.encode(part.texts)).cpu()
            losses[name] = mean_interval(task_loss(scores, part.labels, per_sample=True))
            accuracy[name] = Share.of(scores.argmax(1) == part.labels)
    return Trained(model, [], losses, accuracy)


def _texts(data: Any, reader: Reader) -> Texts:
    texts, labels = labelled_texts(data, reader.names)
    if labels is None:
        raise InputError("train needs labels: give (texts, labels)")
    return Texts.of(texts, labels)
