"""Published ImageNet models under `selfhealing evaluate`, beside their publishers' own pipelines.

python -m benchmarks.published_models FOLDER microsoft/resnet-50 timm/resnet18.a1_in1k
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import torch
from PIL import Image

from selfhealing.harness.runs.runner import checked_experiment, run_experiment


def evaluated(out, **settings):
    """Run a robustness experiment without defences at a budget of 0."""
    settings |= {"defences": [], "threats": [{"norm": "linf", "eps": 0}]}
    return run_experiment(checked_experiment(settings, Path(), ""), Path(out)).results["rows"][0]


def publishers_pipeline(name):
    """The function from a picture to scores that the model's card gives."""
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda picture: model(transform(picture)[None])
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModelForImageClassification.from_pretrained(name)
    return lambda picture: model(**processor(picture, return_tensors="pt")).logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="pictures in a folder for each WordNet id")
    parser.add_argument("models", nargs="+")
    given = parser.parse_args()
    for name in given.models:
        with tempfile.TemporaryDirectory() as out, torch.no_grad():
            evaluated(out, model=name, data=given.folder)
            samples = pd.read_json(Path(out, "samples.jsonl"), lines=True)
            scores = publishers_pipeline(name)
            theirs = [int(scores(Image.open(p).convert("RGB")).argmax()) for p in samples["path"]]
        same, right = (samples["prediction"] == theirs).sum(), samples["clean"].sum()
        print(f"{name}: the same class on {same} of {len(samples)} pictures, {right} right")


if __name__ == "__main__":
    main()
