"""Clean, attacked and healed images side by side."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from torch import Tensor


def gallery(
    found: Mapping[str, Tensor], classes: Sequence[str], bounds: Sequence[float] | None
) -> Figure:
    """A column per sample. Each picture's title is the prediction for it, in red if wrong."""
    strips = [("clean", "clean", "labels")]
    if "attacked" in found:
        strips.append(("attacked", "attacked", "attacked prediction"))
    for attack in (each for each in ("corrupted", "oblivious", "adaptive") if each in found):
        if attack != "adaptive" or not found["adaptive"].equal(found["oblivious"]):
            title = attack if attack == "corrupted" else f"{attack} attack"
            strips.append((title, attack, f"{attack} prediction"))
            healed = f"{attack} healed" if f"{attack} healed" in found else attack
            strips.append(("healed", healed, f"{attack} healed prediction"))
    labels = found["labels"].tolist()
    low, high = bounds or map(float, found["clean"].aminmax())
    figure = Figure(figsize=(0.5 + 1.05 * len(labels), 1.25 * len(strips)), layout="constrained")
    grid = figure.subplots(len(strips), len(labels), squeeze=False)
    for strip, (title, images, guesses) in zip(grid, strips, strict=True):
        strip[0].set_ylabel(title, fontsize=8)
        for axes, image, guess, label in zip(
            strip, found[images], found[guesses].tolist(), labels, strict=True
        ):
            pixels = ((image.float() - low) / (high - low)).clamp(0, 1)
            pixels = pixels.movedim(0, -1).squeeze(-1) if pixels.ndim == 3 else pixels
            axes.imshow(pixels.numpy(), cmap="gray", vmin=0, vmax=1)
            name = classes[guess] if guess < len(classes) else f"other ({guess})"
            axes.set_title(
                name.split(",")[0][:16], fontsize=8, color="black" if guess == label else "#c0182b"
            )
            axes.set(xticks=[], yticks=[])
    return figure
