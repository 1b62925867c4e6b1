"""Table 3.1's system with the author's own input network: an FCN on ImageNet's VGG-16.

It is fitted on CIFAR-10's training images, for the published ResNet-20. Control is greedy, since
`benchmarks.pmp_ablation` shows that the solver adds nothing. `--models` keeps the fit.
"""

import sys
import time
import warnings

from huggingface_hub import hf_hub_download

import selfhealing as sh
from benchmarks.measure import header, parser, percent, row
from benchmarks.resnet_healing import cifar
from selfhealing.plugins.models.resnet20 import published_resnet20

NETWORK = {"width": 64, "stages": 5, "batch_size": 64, "learning_rate": 0.0002, "augment": True}
THREATS = {"Linf 8/255": ("linf", 8 / 255), "L2 0.5": ("l2", 0.5), "L1 12": ("l1", 12)}
PUBLISHED = 63.9, 82.1, 75.8


def fitted(model, epochs, folder):
    if not (path := folder / f"resnet20-pretrained-fcn-{epochs}.safetensors").exists():
        weights = hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")
        embedding = {**NETWORK, "start_from": weights, "epochs": epochs}
        start = time.process_time()
        fit = {"preset": "paper-pmp", "embedding": embedding, "controller": "greedy"}
        folder.mkdir(parents=True, exist_ok=True)
        sh.save(sh.heal(model, cifar().train, **fit), path)
        print(f"The fit took {(time.process_time() - start) / 60:.0f} CPU min.", file=sys.stderr)
    return sh.load(path, model)


def main():
    options = parser(__doc__)
    options.add_argument("--epochs", type=int, default=12)
    given, model = options.parse_args(), published_resnet20().requires_grad_(False)
    warnings.simplefilter("ignore", UserWarning)
    healed = fitted(model, given.epochs, given.models)
    test = cifar().test.split(given.samples, 0)[0].take()
    header("threat", "clean %", "oblivious %", "the dissertation's %", "robust %")
    for (name, (norm, eps)), theirs in zip(THREATS.items(), PUBLISHED, strict=True):
        result = sh.evaluate(healed, test, norm=norm, eps=eps, effort="quick")
        row(name, percent(result.clean), percent(result.oblivious), theirs, percent(result.robust))


if __name__ == "__main__":
    main()
