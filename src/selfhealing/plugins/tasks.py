"""Registers the built-in tasks. Data and attacks build on them, so they live in `api.tasks`."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl

_TASKS = "selfhealing.api.tasks"


@hookimpl
def register_tasks() -> Iterator[Ref]:
    yield Ref("classes", f"{_TASKS}.classes:Classes", "Each sample has one class")
    summary = "Each class is present or absent"
    yield Ref("several-labels", f"{_TASKS}.several_labels:SeveralLabels", summary)
    summary = "Each output is a number, which is right within a tolerance"
    yield Ref("amounts", f"{_TASKS}.amounts:Amounts", summary, example={"tolerance": 0.1})
    yield Ref("masks", f"{_TASKS}.masks:Masks", "Each pixel has a class")
    summary = "Each output is a vector, which is right while it is near the clean input's"
    yield Ref("embedding", f"{_TASKS}.embedding:Embedding", summary)
    summary, example = "Each output has a task of its own", {"outputs": ["classes"]}
    yield Ref(
        "several-outputs", f"{_TASKS}.several_outputs:SeveralOutputs", summary, example=example
    )
