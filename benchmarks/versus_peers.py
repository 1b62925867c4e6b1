"""L0 and targeted Linf on the published models, beside Foolbox's and torchattacks' attacks."""

from functools import partial
from importlib.util import find_spec
from unittest import mock

import foolbox
import torch

import selfhealing as sh
from benchmarks.measure import counted, header, parser, row, wanted
from benchmarks.subjects import FAST_FGSM, REPORTED
from selfhealing._internal.torch import fast

SUBJECTS = [FAST_FGSM, *REPORTED[-3:]]
PIXELS = {"mnist": 5, "cifar": 2, "resne": 1}
RESTARTS, STEPS, EFFORTS = 5, 50, ("quick", "standard")


class FMN(foolbox.attacks.L0FMNAttack):
    def project(self, x, x0, epsilon):
        """Foolbox indexes past the last value once a sample's budget has grown to all of them."""
        return super().project(x, x0, epsilon.minimum(x.flatten(1).shape[1] - 1))


def fmn(model, x, y, pixels, steps):
    attack = FMN(steps=steps)
    return attack.run(foolbox.PyTorchModel(model, (0, 1)), x, y)


def one_pixel(model, x, y, pixels):
    import torchattacks

    return torchattacks.OnePixel(model, pixels, steps=10, popsize=40)(x, y)


def targeted_pgd(model, x, targets, eps):
    """Each sample keeps the first restart that reaches its target."""
    found, wrapped = x.clone(), foolbox.PyTorchModel(model, (0, 1))
    attack = foolbox.attacks.LinfPGD(steps=STEPS, rel_stepsize=0.1)
    for _ in range(RESTARTS):
        if len(rows := (model(found).argmax(1) != targets).nonzero()[:, 0]):
            aim = foolbox.TargetedMisclassification(targets[rows])
            found[rows] = attack.run(wrapped, x[rows], aim, epsilon=eps)
    return found


def main():
    options = parser(__doc__)
    options.set_defaults(samples=None)
    arguments = options.parse_args()
    header("model", "threat", "attack", "robust %", "CPU s")
    for subject in (each for each in SUBJECTS if wanted(each.name, arguments.names)):
        model, data = subject.load()
        x, y = subject.test(data, arguments.samples or (25 if "resnet" in subject.name else 100))
        model.requires_grad_(False)
        with mock.patch.object(fast, "has_bfloat16", return_value=False):
            sparse(subject.file.partition(".")[0], model, x, y)
            targeted(subject.file.partition(".")[0], model, x, y, 2 * subject.eps)


def sparse(name, model, x, y):
    pixels, right = PIXELS[name[:5]], model(x).argmax(1) == y
    ours(name, f"L0 {pixels}", model, (x, y), norm="l0", eps=pixels)
    peers = {"Foolbox L0 FMN, 300 steps": partial(fmn, steps=300)}
    if find_spec("torchattacks") and not name.startswith("resnet"):
        peers["torchattacks OnePixel"] = one_pixel
    for peer, attack in peers.items():
        torch.manual_seed(0)
        with counted(model) as cost:
            found = attack(model, x[right], y[right], pixels)
        allowed = (found != x[right]).any(1).flatten(1).sum(1) <= pixels
        broken = allowed & (model(found).argmax(1) != y[right])
        row("", "", peer, f"{100 * (right.sum() - broken.sum()) / len(x):.1f}", f"{cost.cpu:.1f}")


def targeted(name, model, x, y, eps):
    torch.manual_seed(0)
    targets, right = (y + torch.randint(1, 10, y.shape)) % 10, model(x).argmax(1) == y
    eps = min(eps, 0.33)
    ours(name, f"targeted Linf {eps:.3g}", model, (x, y), eps=eps, target=targets)
    with counted(model) as cost:
        found = targeted_pgd(model, x[right], targets[right], eps)
    survivors = (model(found).argmax(1) != targets[right]).sum()
    peer = f"Foolbox PGD, {RESTARTS} × {STEPS} steps"
    row("", "", peer, f"{100 * survivors / len(x):.1f}", f"{cost.cpu:.1f}")


def ours(name, threat, model, data, **options):
    for effort in EFFORTS:
        with counted(model) as cost:
            result = sh.evaluate(model, data, effort=effort, **options)
        cells = f"{100 * result.robust.value:.1f}", f"{cost.cpu:.1f}"
        row(name, threat, f"selfhealing, {effort}" + ", untrusted" * (not result.trusted), *cells)


if __name__ == "__main__":
    main()
