"""L0 and targeted Linf on the published models, beside Foolbox's and torchattacks' attacks."""

from functools import partial
from importlib.util import find_spec

import foolbox
import torch

from benchmarks.measure import counted, header, parser, progress, row, seconds_to, wanted
from benchmarks.subjects import FAST_FGSM, REPORTED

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
    header("model", "threat", "attack", "robust %", "CPU s", "CPU s to the best peer's %")
    for subject in (each for each in SUBJECTS if wanted(each.name, arguments.names)):
        model, data = subject.load()
        x, y = subject.test(data, arguments.samples or (25 if "resnet" in subject.name else 100))
        name = subject.file.partition(".")[0].partition("/")[0]
        model.requires_grad_(False)
        progress(model, (x[:2], y[:2]), eps=0.1)  # so that no row pays for the imports
        sparse(name, model, x, y)
        targeted(name, model, x, y, 2 * subject.eps)


def sparse(name, model, x, y):
    pixels, right = PIXELS[name[:5]], model(x).argmax(1) == y
    attacks, peers = {"Foolbox L0 FMN, 300 steps": partial(fmn, steps=300)}, {}
    if find_spec("torchattacks") and not name.startswith("resnet"):
        attacks["torchattacks OnePixel"] = one_pixel
    for peer, attack in attacks.items():
        torch.manual_seed(0)
        with counted(model) as cost:
            found = attack(model, x[right], y[right], pixels)
        allowed = (found != x[right]).any(1).flatten(1).sum(1) <= pixels
        broken = allowed & (model(found).argmax(1) != y[right])
        peers[peer] = float(right.sum() - broken.sum()) / len(x), cost.cpu
    compare(name, f"L0 {pixels}", peers, model, (x, y), norm="l0", eps=pixels)


def targeted(name, model, x, y, eps):
    torch.manual_seed(0)
    targets, right = (y + torch.randint(1, 10, y.shape)) % 10, model(x).argmax(1) == y
    eps = min(eps, 0.33)
    with counted(model) as cost:
        found = targeted_pgd(model, x[right], targets[right], eps)
    robust = float((model(found).argmax(1) != targets[right]).sum()) / len(x)
    peers = {f"Foolbox PGD, {RESTARTS} × {STEPS} steps": (robust, cost.cpu)}
    compare(name, f"targeted Linf {eps:.3g}", peers, model, (x, y), eps=eps, target=targets)


def compare(name, threat, peers, model, data, **options):
    """Print our rows, and then those of `peers`, which has each one's figure and seconds."""
    best = min(robust for robust, _ in peers.values())
    for effort in EFFORTS:
        result, points = progress(model, data, effort=effort, **options)
        (seconds, robust), reached = points[-1], seconds_to(best, points)
        attack = f"selfhealing, {effort}" + ", untrusted" * (not result.trusted)
        cells = f"{100 * robust:.1f}", f"{seconds:.1f}", f"{reached:.1f}" if reached else "never"
        row(name, threat, attack, *cells)
    for peer, (robust, seconds) in peers.items():
        row("", "", peer, f"{100 * robust:.1f}", f"{seconds:.1f}", "")


if __name__ == "__main__":
    main()
