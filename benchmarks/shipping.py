"""Exports of a healed ResNet-20 and DistilBERT, beside PyTorch at batch sizes 1 and 64."""

import os
import tempfile
from pathlib import Path

import onnxruntime
import pandas as pd
import torch
import transformers

import selfhealing as sh
from benchmarks.measure import header, parser, row, wanted
from benchmarks.resnet_healing import cifar, resnet
from selfhealing.api.scores import score_tensor

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def healed_resnet(given):
    """With the controller that benchmarks.resnet_healing has fitted."""
    test = cifar().test
    healed = sh.load(given.controller, resnet())
    return healed, lambda size: {"input": test.take(slice(size))[0]}


def healed_distilbert(_given):
    file = Path(os.environ["SELFHEALING_DATA"]) / "sst2" / "train.tsv"
    texts = pd.read_csv(file, sep="\t", quoting=3).iloc[:, 0].tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    embedding = {"name": "tucker", "variance": 0.99}
    healed = sh.heal(model, texts[64:164], tokenizer=tokenizer, embedding=embedding)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return healed, lambda size: dict(tokenizer(texts[:size], **options))


def main():
    options = parser(__doc__)
    options.add_argument("--controller", type=Path, help="the ResNet-20's")
    given = options.parse_args()
    header("model", "batch", "largest difference under ONNX Runtime", "control's own effect", "MB")
    for name, make in {"resnet20": healed_resnet, "distilbert": healed_distilbert}.items():
        if not wanted(name, given.names):
            continue
        healed, batch = make(given)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            sh.export(healed, file := Path(folder) / "healed.onnx", batch(2).get("input", batch(2)))
            session = onnxruntime.InferenceSession(file)
            for size in (1, 64):
                inputs = batch(size)
                (found,) = session.run(None, {key: each.numpy() for key, each in inputs.items()})
                ours, plain = (score_tensor(m(*inputs.values())) for m in (healed, healed.model))
                gaps = (float((ours - each).abs().max()) for each in (torch.tensor(found), plain))
                row(name, size, *(f"{gap:.1e}" for gap in gaps), f"{file.stat().st_size / 1e6:.1f}")


if __name__ == "__main__":
    main()
