"""The defaults of `heal` on a model that they weren't chosen on: a small ViT on Fashion-MNIST."""

import time

import transformers

import selfhealing as sh
from benchmarks.measure import parser, row
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.harness.training.cache import train_once

THREAT = {"norm": "linf", "eps": 0.1}
SIZES = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 2}


def main():
    options = parser(__doc__)
    options.add_argument("--fit-samples", type=int, default=3000)
    given = options.parse_args()
    data, trainer = (
        build("dataset", "fashion-mnist").load(),
        build("trainer", {"name": "erm", "epochs": 1, "batch_size": 64}),
    )
    config = transformers.ViTConfig(
        image_size=28, patch_size=7, num_channels=1, num_hidden_layers=3, num_labels=10, **SIZES
    )
    with seeded(0):
        model = transformers.ViTForImageClassification(config)
    train_once(model, lambda: trainer.train(model, data), 0, trainer)
    start = time.process_time()
    healed = sh.heal(model, data.train.split(given.fit_samples, 0)[0], threat=THREAT)
    weights = [sum(w.numel() for w in each.parameters()) for each in (healed.law, model)]
    row(
        f"{time.process_time() - start:.0f} CPU s", weights, len(healed.sites), healed.recipe.tuning
    )
    print(sh.evaluate(healed, data.test.split(given.samples, 0)[0], **THREAT, effort="quick"))


if __name__ == "__main__":
    main()
