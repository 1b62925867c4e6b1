"""Users' own texts, in a file or on the Hugging Face hub."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from selfhealing.api.errors import InputError, brief, unknown
from selfhealing.api.options import Number, Plugin, UserPath
from selfhealing.api.text import TextSplits, label_name
from selfhealing.datasets.left_out import left_out
from selfhealing.datasets.texts.files import read_texts
from selfhealing.datasets.texts.labelled import Labelled, labelled, task

_HELD_OUT: tuple[str, ...] = ("validation", "valid", "val", "dev", "test")


class _Columns(Plugin):
    text: Annotated[
        tuple[str, ...] | None,
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    ] = Field(default=None, min_length=1, max_length=2)
    """The column of texts, or a pair of columns. Usual names are found without it."""
    label: str | None = None
    """The column of labels."""
    test_share: Number | None = Field(default=None, gt=0, lt=1)
    """The share to test on, when the data has no test part. The default is a fifth or, if
    nothing is trained or fitted, all of it."""


class OwnTexts(_Columns):
    """A CSV, TSV, Excel, Parquet or JSON Lines file with a text and a label in each row.

    A null text or a stray quote that swallows rows is refused with its place. A file may hold 2 GiB
    unpacked, and a text a million characters, which are cut at the model's own length.
    """

    path: UserPath
    """The file. A relative path counts from the experiment file."""
    test: UserPath | None = None
    """A second file, with the test texts."""
    sheet: str | None = None
    """The Excel sheet, if several have the label column."""
    encoding: str = "utf-8-sig"
    """The encoding of a text file."""

    def texts(self) -> TextSplits:
        test = None if self.test is None else self._read(self.test)
        return task(self._read(self.path), test, share=self.test_share)

    def _read(self, path: Path) -> Labelled:
        try:
            frame = read_texts(path, self.label, self.encoding, self.sheet)
            return labelled(frame, self.text, self.label)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


class HubTexts(_Columns):
    """Read through the `datasets` library. Rows that it marks as unlabelled are left out.

    It tests on the publisher's held-out split. If several could be that, name one as `test`.
    """

    id: str
    """The data set's name on the hub, or a folder that `datasets` can load."""
    config: str | None = None
    """Its configuration, such as `sst2` of `nyu-mll/glue`."""
    train: str = "train"
    """The split to train on."""
    test: str | None = None
    """The split to test on. The default is the publisher's held-out one, if that is clear."""

    def texts(self) -> TextSplits:
        import datasets

        try:
            splits = datasets.load_dataset(self.id, self.config)
        except Exception as error:  # its errors have no common base
            raise InputError(f"cannot load the data set {self.id!r}: {brief(error)}") from None
        test = self.test or self._held_out(list(splits))
        for name in filter(None, (self.train, test)):
            if name not in splits:
                raise unknown("split", name, splits)
        named = getattr(splits[self.train].features.get(self.label or "label"), "names", ())
        classes = [label_name(name) for name in named]
        held = None if test is None else self._read(splits[test], classes)
        return task(self._read(splits[self.train], classes), held, classes, self.test_share)

    def _held_out(self, names: list[str]) -> str | None:
        """The publisher's held-out split. Only data with no other is divided here."""
        others = [name for name in names if name != self.train]
        usual = [name for name in _HELD_OUT if name in others]
        likely = usual or [name for name in others if name.startswith(("val", "dev", "test"))]
        if usual or len(likely) == 1:
            return likely[0]
        if others and self.test_share is None:
            raise InputError(f"which split is held out? Name one of {', '.join(others)} as `test`")
        return None

    def _read(self, split: Any, classes: list[str]) -> Labelled:
        frame, label = split.to_pandas(), self.label or "label"
        if classes:
            left_out("as rows without a label", list(frame.index[frame[label] < 0]))
            if (frame := frame[frame[label] >= 0]).empty:
                raise InputError("a split has no labels: name another as `test` or `train`")
            frame = frame.assign(**{label: frame[label].map(classes.__getitem__)})
        return labelled(frame, self.text, self.label)
