"""Feedback, the default method of healing: it corrects damage that nobody named.

`fit.py` is the whole fit, from top to bottom. `statistics.py` measures how far a sample is from
clean data, `law.py` turns that error into a control, and `detector.py` into a p-value.
`distillation.py` trains the law under the random damage of `disturbances/`, and `dead_band.py`
chooses where it acts. `corrections/` repairs large pictures before the model sees them, and
`adaptation.py` adds an alignment to shifted inputs, and `alignment_method.py` fits that alone.
`method.py` has the defaults and the sites, `design.py` chooses the parts, and `effort.py` the time.
"""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_methods() -> Iterator[Ref]:
    summary = "Learns to correct random damage, from each sample's own statistics"
    yield Ref("feedback", f"{__name__}.method:FeedbackMethod", summary)
    summary = "Repairs one lasting shift in closed form, in seconds"
    yield Ref("alignment", f"{__name__}.alignment_method:AlignmentMethod", summary)


@hookimpl
def register_embeddings() -> Iterator[Ref]:
    summary = "Each sample's own means and spreads"
    yield Ref("statistics", f"{__name__}.statistics:Statistics", summary)


@hookimpl
def register_controllers() -> Iterator[Ref]:
    yield Ref("feedback", f"{__name__}.law:Feedback", "Learned, on each sample's statistics")


@hookimpl
def register_corrections() -> Iterator[Ref]:
    folder = f"{__name__}.corrections"
    yield Ref("despeckle", f"{folder}.despeckle:Despeckle", "Replaces dead, hot and random pixels")
    yield Ref("notch", f"{folder}.notch:Notch", "Removes stripes, waves and banding")
    yield Ref("levels", f"{folder}.levels:Levels", "Stretches a flat, dark or veiled picture")
    yield Ref("deconvolution", f"{folder}.deconvolution:Deconvolution", "Estimates and undoes blur")
    yield Ref(
        "network", f"{folder}.network:Network", "Learns to remove local damage, such as noise"
    )


@hookimpl
def register_trainers() -> Iterator[Ref]:
    summary = "Keeps a trained model's answers under disturbances"
    yield Ref("distillation", f"{__name__}.distillation:Distillation", summary)


@hookimpl
def register_corruptions() -> Iterator[Ref]:
    summary = "Random damage of many kinds, which healing learns from"
    yield Ref("disturbances", f"{__name__}.disturbances.mixture:Disturbances", summary)
