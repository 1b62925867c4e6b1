"""Failures as pictures: the input, the change, and the model's answer before and after it."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from torch import Tensor

from selfhealing.harness.runs.pages.plots import wrapped

WRONG_COLOUR = "#c0182b"


def class_names(numbers: Tensor, classes: Sequence[str]) -> list[str]:
    """Return each class's first name, wrapped to fit above a picture."""
    known = (classes[n] if n < len(classes) else f"other ({n})" for n in numbers.tolist())
    return [wrapped(name.split(",")[0], 14) for name in known]


def gallery(
    found: Mapping[str, Tensor], classes: Sequence[str], bounds: Sequence[float] | None
) -> Figure:
    """A column per sample. Each picture's title is the prediction for it, in red if wrong."""
    # Runs of 0.1.0 have a healed model's examples under other names.
    key = next(each for each in ("attacked", "adaptive", "corrupted") if each in found)
    guesses, labels = found.get(f"{key} healed prediction"), found["labels"]
    guesses = found[f"{key} prediction"] if guesses is None else guesses
    low, high = bounds or map(float, found["clean"].aminmax())
    clean, changed = ((found[each].float() - low) / (high - low) for each in ("clean", key))
    sizes = (changed - clean).flatten(1).abs().amax(1).clamp(min=1e-9)
    change = 0.5 + (changed - clean) / (2 * sizes.view(-1, *[1] * (clean.ndim - 1)))

    strips = {
        "input": (clean, class_names(labels, classes)),
        "change": (change, [f"×{0.5 / size:.3g}" for size in sizes.tolist()]),
        "changed input": (changed, class_names(guesses, classes)),
    }
    if (healed := found.get(f"{key} healed")) is not None:
        strips["after control"] = (healed.float() - low) / (high - low), [""] * len(labels)
    figure = Figure(figsize=(0.5 + 1.05 * len(labels), 1.35 * len(strips)), layout="constrained")
    grid = figure.subplots(len(strips), len(labels), squeeze=False)
    for strip, (name, (images, titles)) in zip(grid, strips.items(), strict=True):
        strip[0].set_ylabel(name, fontsize=8)
        wrong = (guesses != labels) & (images is changed)
        for axes, image, title, red in zip(strip, images.clamp(0, 1), titles, wrong, strict=True):
            pixels = image.movedim(0, -1).squeeze(-1) if image.ndim == 3 else image
            axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=8, color=WRONG_COLOUR if red else "black")
            axes.set(xticks=[], yticks=[])
    return figure
