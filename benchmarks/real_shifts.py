"""Real shifts: another speaker, gas sensors that aged, USPS for MNIST, and CIFAR-10 as JPEG.

Each shift is cut into two random halves. A method may adapt to the inputs of the first, without
their labels, and is judged on the second. Batch-norm adaptation and Tent meet both halves as one
stream in batches of 64, so they also adapt to the judged inputs. Each of the two is given the best
of its options on the judged half, which favours it.

`--outside` has a folder for each of these public repositories, under the repository's name:
Jakobovski/free-spoken-digit-dataset, miltongneto/Gas-Sensor-Array-Drift and phase/cs570. The
`--tune` shifts are other speakers, other batches and corruptions, on which to choose settings.
Trained models and fitted controllers are kept in `--models`.
"""

import io
import os
import tarfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from scipy.io import wavfile
from sklearn.datasets import load_svmlight_file
from torch import Tensor, nn
from torch.nn import functional

import selfhealing as sh
from benchmarks.common_corruptions import ADAPTING, USUAL
from benchmarks.measure import header, parser, row, wanted
from benchmarks.resnet_healing import cifar, resnet
from selfhealing._internal.registry.defences import defended
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.torch.state import seeded
from selfhealing.api.data import Samples, Splits
from selfhealing.harness.core.storage import Record
from selfhealing.plugins.threats.common_corruptions import CommonCorruptions

BATCH, MOST_SHIFTED = 64, 2000
BASELINES = {
    "batch-norm": [ADAPTING["batch-norm"][USUAL], {"prior": 64}],
    "tent": [ADAPTING["tent"][USUAL], {}, {"prior": 64}],
}
KNOWN_SPEAKERS = ("jackson", "nicolas", "theo")
BANDS, FRAMES = 32, 48
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Source:
    """A trained model with the clean data that it is healed on, and clean data that it isn't."""

    name: str
    model: nn.Module
    train: Pair
    test: Pair


def divided(data, count):
    """A random `count` of the samples, and the rest."""
    order = torch.randperm(len(data[1]), generator=torch.Generator().manual_seed(0))
    return [(data[0][rows], data[1][rows]) for rows in (order[:count], order[count:])]


def halves(shifted):
    """The inputs to adapt to, and the samples to judge on."""
    shifted = divided(shifted, MOST_SHIFTED)[0]
    (unlabelled, _), judged = divided(shifted, len(shifted[1]) // 2)
    return unlabelled, judged


def trained(name, build_model, data, epochs, folder):
    """Train a model on four fifths of `data`, unless `folder` has its weights."""
    train, test = divided(data, len(data[1]) * 4 // 5)
    with seeded(0):
        model = build_model(train[0])
        if not (path := folder / f"{name}.safetensors").exists():
            optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
            steps = epochs * (len(train[1]) // BATCH)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
            for _ in range(steps):
                rows = torch.randint(len(train[1]), (BATCH,))
                optimiser.zero_grad()
                functional.cross_entropy(model(train[0][rows]), train[1][rows]).backward()
                optimiser.step()
                schedule.step()
            Record(model.state_dict()).write(path)
    model.load_state_dict(safetensors.torch.load_file(path))
    return Source(name, model.eval(), train, test)


def log_mel(samples, rate):
    """A recording's log power in mel bands, stretched to a fixed number of frames."""
    window = torch.hann_window(256)
    power = torch.stft(samples, 256, 80, window=window, return_complex=True).abs().square()
    mels = torch.log1p(torch.linspace(0, rate / 2, len(power)) / 700)
    centres = torch.linspace(0, mels[-1], BANDS + 2)[1:-1, None]
    triangles = (1 - (mels - centres).abs() / centres[0]).clamp(min=0)
    return functional.interpolate((triangles @ power + 1e-6).log()[None], FRAMES, mode="linear")[0]


@cache
def spoken(outside, *speakers):
    inputs, labels = [], []
    for path in sorted((outside / "free-spoken-digit-dataset/recordings").glob("*.wav")):
        digit, speaker, _ = path.stem.split("_")
        if speaker in speakers:
            rate, samples = wavfile.read(path)
            inputs.append(log_mel(torch.tensor(samples / 2**15).float(), rate))
            labels.append(int(digit))
    return torch.stack(inputs), torch.tensor(labels)


def speech_model(_inputs):
    layers = []
    for channels, stride in ((BANDS, 1), (64, 2), (64, 2), (64, 1)):
        layers += [nn.Conv1d(channels, 64, 5, stride, 2), nn.BatchNorm1d(64), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10))


def speaker_shifts(outside, folder, tune):
    source = trained("spoken-digits", speech_model, spoken(outside, *KNOWN_SPEAKERS), 30, folder)
    for speaker in ("lucas", "yweweler") if tune else ("george",):
        yield f"speaker {speaker}", source, partial(spoken, outside, speaker)


def gas(outside, *batches):
    """The sensors' readings, whose sizes span five orders of magnitude, on a log scale."""
    files = (outside / f"Gas-Sensor-Array-Drift/Dataset/batch{number}.dat" for number in batches)
    readings, gases = zip(*(load_svmlight_file(str(file)) for file in files), strict=True)
    inputs = torch.tensor(np.concatenate([part.toarray() for part in readings])).float()
    return inputs.asinh(), torch.tensor(np.concatenate(gases)).long() - 1


def gas_model(inputs):
    layers = [nn.BatchNorm1d(inputs.shape[1])]
    for features in (inputs.shape[1], 64):
        layers += [nn.Linear(features, 64), nn.BatchNorm1d(64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, 6))


def gas_shifts(outside, folder, tune):
    source = trained("gas", gas_model, gas(outside, 1, 2), 40, folder)
    for batch in (3, 4, 5) if tune else (6, 8, 9):
        yield f"gas batch {batch}", source, partial(gas, outside, batch)


def usps(outside):
    """USPS's test digits, enlarged to MNIST's size as is usual in domain adaptation."""
    table = torch.tensor(np.loadtxt(outside / "cs570/data/zip.test.gz")).float()
    pictures = (table[:, 1:].view(-1, 1, 16, 16) + 1) / 2
    return functional.interpolate(pictures, 28, mode="bilinear"), table[:, 0].long()


def digit_model(_inputs):
    layers = []
    for channels, width in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(channels, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU()]
    head = [nn.Linear(1024, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def redrawn(data, zoom, shear, stroke):
    """Digits that are larger, slanted or drawn with a thicker pen."""
    pictures = functional.max_pool2d(data[0], stroke, 1, stroke // 2)
    matrices = torch.tensor([[1, shear, 0], [0, 1, 0]]).expand(len(pictures), 2, 3) / zoom
    grid = functional.affine_grid(matrices, pictures.shape, align_corners=False)
    return functional.grid_sample(pictures, grid, align_corners=False), data[1]


def digit_shifts(outside, folder, tune):
    mnist = build("dataset", {"name": "idx", "path": data_folder() / "mnist"}).load()
    source = trained("mnist", digit_model, mnist.undivided.take(), 8, folder)
    if not tune:
        yield "USPS", source, partial(usps, outside)
        return
    yield "MNIST slanted", source, partial(redrawn, source.test, 1, 0.6, 1)
    yield "MNIST small and thick", source, partial(redrawn, source.test, 0.75, 0, 3)


def jpeg_copy():
    pictures, labels = [], []
    with tarfile.open(data_folder() / "cifar10-jpeg.tar.xz") as archive:
        for member in archive:
            if member.isfile() and "test" in (parts := Path(member.name).parts):
                picture = Image.open(io.BytesIO(archive.extractfile(member).read()))
                pictures.append(np.array(picture.convert("RGB")))
                labels.append(cifar().classes.index(parts[-2]))
    return torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255, torch.tensor(labels)


def corrupted(data, corruption):
    sets = CommonCorruptions(severities=(3,)).sets(Samples.of(*data), 0)
    return next(copy for copy in sets if copy.corruption == corruption).samples.take()


def cifar_shifts(_outside, _folder, tune):
    train, test = cifar().train.take(slice(5000)), cifar().test.take(slice(1000))
    source = Source("resnet20", resnet(), train, test)
    if not tune:
        yield "CIFAR-10 JPEG", source, jpeg_copy
        return
    others = cifar().test.take(slice(1000, 2000))
    for corruption in ("pixelate", "motion_blur"):
        yield f"CIFAR-10 {corruption}", source, partial(corrupted, others, corruption)


def data_folder():
    return Path(os.environ["SELFHEALING_DATA"])


def shifts(outside, folder, tune):
    """Yield each shift's name, its source, and the function that reads its samples."""
    for family in (speaker_shifts, gas_shifts, digit_shifts, cifar_shifts):
        yield from family(outside, folder, tune)


def healed(source, path, shifted=None):
    if not path.exists():
        sh.save(sh.heal(source.model, source.train, shifted=shifted), path)
    return sh.load(path, source.model)


def accuracy(model, data):
    return 100 * sh.evaluate(model, data).clean.value


def baseline_accuracy(name, source, unlabelled, judged):
    """The best accuracy on the judged half, over the baseline's options."""
    train = Samples.of(*source.train)
    data, stream = Splits(train, train, ()), torch.cat([unlabelled, judged[0]])
    accuracies = []
    for options in BASELINES[name]:
        model = defended(build("defence", {"name": name, **options}), source.model, data, 0)
        with torch.no_grad():
            answers = torch.cat([model(batch).argmax(1) for batch in stream.split(BATCH)])
        right = answers[len(unlabelled) :] == judged[1]
        accuracies.append(100 * float(right.double().mean()))
    return max(accuracies)


def main():
    options = parser(__doc__)
    options.add_argument("--outside", type=Path, required=True, help="the public repositories")
    options.add_argument("--tune", action="store_true", help="use the shifts for choosing settings")
    given = options.parse_args()
    columns = ("no defence", "default", "`shifted=`", "batch-norm", "Tent")
    header("shift", "judged", *columns, "clean", "clean, `shifted=`")
    for name, source, read in shifts(given.outside, given.models, given.tune):
        if not wanted(name, given.names):
            continue
        unlabelled, judged = halves(read())
        default = healed(source, given.models / f"{source.name}-healed.safetensors")
        adapted = healed(source, given.models / f"{name}-adapted.safetensors", unlabelled)
        figures = [accuracy(model, judged) for model in (source.model, default, adapted)]
        figures += [baseline_accuracy(method, source, unlabelled, judged) for method in BASELINES]
        figures += [accuracy(model, source.test) for model in (source.model, adapted)]
        row(name, len(judged[1]), *(f"{figure:.1f}" for figure in figures))


if __name__ == "__main__":
    main()
