"""The default suite beside AutoAttack, on the same models and samples, in float32.

AutoAttack's outcome and cost are kept beside the models, since they take so much longer.
"""

from dataclasses import asdict
from unittest import mock

import torch

import selfhealing as sh
from benchmarks.measure import Cost, autoattack_survivors, counted, header, parser, row, wanted
from benchmarks.subjects import FAST_FGSM, FAST_PGD, REPORTED, TUNING, Published
from selfhealing._internal.torch import fast
from selfhealing.harness.core.storage import Record


def main():
    options = parser(__doc__)
    options.add_argument("--tuning", action="store_true", help="the models to develop on")
    options.add_argument("--published", action="store_true", help="other people's models alone")
    options.set_defaults(samples=None)
    arguments = options.parse_args()
    header(
        *("model", "eps", "samples", "clean %", "ours %", "AutoAttack %"),
        *("only we broke", "only it broke", "our CPU s", "its CPU s", "speed-up", "diagnostics"),
    )
    published = [FAST_FGSM, FAST_PGD, *(each for each in REPORTED if isinstance(each, Published))]
    for subject in TUNING if arguments.tuning else published if arguments.published else REPORTED:
        if wanted(subject.name, arguments.names):
            compare(subject, arguments)


def compare(subject, arguments):
    model, data = subject.load(arguments.models)
    model.to(arguments.device).requires_grad_(False)
    x, y = (each.to(arguments.device) for each in subject.test(data, arguments.samples))
    with mock.patch.object(fast, "has_bfloat16", return_value=False), counted(model) as cost:
        result = sh.evaluate(model, (x, y), norm=subject.norm, eps=subject.eps)
    ours = torch.tensor(result.samples["robust"].to_numpy())
    theirs, cells = None, ["", "", "", f"{cost.cpu:.1f}", "", ""]
    if not arguments.no_autoattack:
        theirs, spent = autoattack(subject, model, x, y, arguments.models)
        cells = [f"{100 * theirs.float().mean():.1f}"]
        cells += [int((theirs & ~ours).sum()), int((ours & ~theirs).sum()), f"{cost.cpu:.1f}"]
        cells += [f"{spent.cpu:.0f}", f"{spent.cpu / cost.cpu:.0f}×"]
    shares = (f"{100 * each.value:.1f}" for each in (result.clean, result.robust))
    codes = ", ".join(finding.code for finding in result.diagnostics)
    row(subject.name, f"{subject.eps:.3g}", len(x), *shares, *cells, codes)


def autoattack(subject, model, x, y, folder):
    path = folder / f"{subject.name}-autoattack-{len(x)}.safetensors"
    if not path.exists():
        with counted(model) as cost:
            survivors = autoattack_survivors(model, x, y, subject.norm, subject.eps)
        Record({"survivors": survivors}, asdict(cost)).write(path)
    record = Record.read(path)
    return record.tensors["survivors"], Cost(**record.notes)


if __name__ == "__main__":
    main()
