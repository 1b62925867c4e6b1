"""SST-2, and the natural language inference sets in their publishers' JSON Lines."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin, UserPath
from selfhealing.api.text import TextSplits
from selfhealing.datasets.download import data_folder, unpacked
from selfhealing.datasets.left_out import left_out
from selfhealing.datasets.texts.files import read_lines, read_texts
from selfhealing.datasets.texts.labelled import Labelled, labelled, task

_NLI = ("entailment", "neutral", "contradiction")
_Sample = Literal["snli-test", "mnli-matched", "mnli-mismatched"]


class _Folder(Plugin):
    path: UserPath | None = None
    """The unpacked folder. The default is the publisher's name for it, in the data folder."""

    def folder(self, name: str, packed: str, home: str) -> Path:
        """The set's folder, or the one inside it that the publisher's archive names `packed`."""
        beside = self.path is None and not (data_folder() / name).is_dir()
        if beside and (data_folder() / packed).is_dir():
            return data_folder() / packed
        outer = unpacked(self.path, name, home)
        return outer / packed if (outer / packed).is_dir() else outer


class SST2(_Folder):
    """Film review sentences (Socher et al., 2013), as train.tsv, dev.tsv and test.tsv."""

    split: Literal["dev", "test"] = "dev"
    """The part to test on. GLUE's copy has no labels in `test`."""

    def texts(self) -> TextSplits:
        folder = self.folder("sst2", "SST-2", "https://dl.fbaipublicfiles.com/glue/data/SST-2.zip")
        train, test = (self._read(folder / f"{name}.tsv") for name in ("train", self.split))
        return task(train, test, ("negative", "positive"))

    def _read(self, path: Path) -> Labelled:
        found = _table(path)
        names = {"0": "negative", "1": "positive"}
        return Labelled(found.texts, [names.get(name, name) for name in found.names])


class SNLI(_Folder):
    """Bowman et al., 2015."""

    split: Literal["dev", "test"] = "test"
    """The part to test on."""

    def texts(self) -> TextSplits:
        folder = self.folder("snli_1.0", "snli_1.0", "https://nlp.stanford.edu/projects/snli/")
        return _inference(*(folder / f"snli_1.0_{name}.jsonl" for name in ("train", self.split)))


class MNLI(_Folder):
    """Williams, Nangia and Bowman, 2018."""

    split: Literal["matched", "mismatched"] = "matched"
    """The part to test on."""

    def texts(self) -> TextSplits:
        folder = self.folder(
            "multinli_1.0", "multinli_1.0", "https://cims.nyu.edu/~sbowman/multinli/"
        )
        names = ("train", f"dev_{self.split}")
        return _inference(*(folder / f"multinli_1.0_{name}.jsonl" for name in names))


class ANLI(_Folder):
    """Nie et al., 2020. Without a round's train.jsonl, it can still be tested on."""

    round: Literal[1, 2, 3] = 1
    """The round to read."""
    split: Literal["dev", "test"] = "test"
    """The part to test on."""

    def texts(self) -> TextSplits:
        folder = self.folder("anli_v1.0", "anli_v1.0", "https://github.com/facebookresearch/anli")
        train, test = (folder / f"R{self.round}/{name}.jsonl" for name in ("train", self.split))
        return task(_pairs(train) if train.exists() else Labelled([], []), _pairs(test), _NLI)


class NLISamples(_Folder):
    """TextFooler's samples of 1,000 pairs (Jin et al., 2020), as TSV files with a header.

    They are `nli/snli-test.tsv`, `mnli-matched.tsv` and `mnli-mismatched.tsv`, with the columns
    `label`, `premise` and `hypothesis`. With `test_share`, one file serves as `train` and `test`.
    """

    train: _Sample = "mnli-mismatched"
    """The sample to fit on."""
    test: _Sample = "mnli-matched"
    """The sample to test on."""
    test_share: Number | None = Field(default=None, gt=0, lt=1)
    """Where `train` and `test` are one file, the share of it that is set aside to test on."""

    def texts(self) -> TextSplits:
        if (one := self.train == self.test) and self.test_share is None:
            raise InputError("fit on one file and test on another, or give a test_share")
        folder = self.folder("nli", "nli", "https://github.com/jind11/TextFooler")
        train, test = (_table(folder / f"{name}.tsv") for name in (self.train, self.test))
        return task(train, None if one else test, _NLI, self.test_share)


def _table(path: Path) -> Labelled:
    try:
        return labelled(read_texts(path, "label"), None, "label")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _inference(train: Path, test: Path) -> TextSplits:
    return task(_pairs(train), _pairs(test), _NLI)


def _pairs(path: Path) -> Labelled:
    keys = ("sentence1", "sentence2", "gold_label", "context", "premise", "hypothesis", "label")
    try:
        frame = read_lines(path, keys=keys)
        if "gold_label" in frame:  # "-" marks a pair on which its labellers didn't agree
            left_out("as rows without a label", list(frame.index[frame["gold_label"] == "-"]))
            frame = frame[frame["gold_label"] != "-"]
        found = labelled(frame, None, None)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    initials = {name[0]: name for name in _NLI}
    return Labelled(found.texts, [initials.get(name, name) for name in found.names])
