"""Data sets that are tables of people, each with a label and a group."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_datasets() -> Iterator[Ref]:
    for name, target, summary in (
        ("two-blobs", "blobs:TwoBlobs", "Two groups in the plane, labelled by different lines"),
        ("adult", "public:Adult", "UCI Adult: income from the 1994 US census"),
        ("compas", "public:COMPAS", "ProPublica's COMPAS data: a new charge within two years"),
        ("table", "own:OwnTable", "Your CSV, Excel or Parquet table, with a group column"),
    ):
        yield Ref(name, f"{__name__}.{target}", summary, heavy=name != "two-blobs")
