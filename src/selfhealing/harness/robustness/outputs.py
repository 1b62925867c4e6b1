"""The rows and files of a robustness run, on images or on texts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from torch import Tensor

from selfhealing.api.data import PictureRows, Samples
from selfhealing.harness.core.identity import digest
from selfhealing.harness.core.provenance import file_digest
from selfhealing.harness.core.stats import Comparison
from selfhealing.harness.core.storage import Record
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.robustness.experiment import Robustness
from selfhealing.harness.robustness.heading import applicable
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.runs.pairing import FINGERPRINT

EXAMPLES = "examples.safetensors"
RECOVERED = "recovered.safetensors"
ADVERSARIAL = "adversarial"


def hurt(row: Mapping[str, Any]) -> bool:
    """Whether the row's defence is significantly worse than none."""
    if (test := row.get("comparison")) is None:  # a measure that is no share of samples
        return str(row["verdict"]).startswith("The defence hurt")
    return bool(Comparison(**test).significant and test["lost"] > test["gained"])


def fingerprints(samples: Samples, size: int) -> list[str]:
    """A short hash of each input. A picture goes by its file, since models resize it."""
    if isinstance(source := samples.source, PictureRows):
        return [str(file_digest(source.paths[row]))[:12] for row in samples.ids.tolist()]
    return [digest(each)[:12] for inputs, _ in samples.batches(size) for each in inputs]


@dataclass(frozen=True)
class Setting:
    """One combination of a sweep's values, or the whole of an experiment without a sweep."""

    experiment: Robustness
    keys: dict[str, Any]
    """What its rows start with."""
    folder: str

    @staticmethod
    def each(experiment: Robustness) -> Iterator["Setting"]:
        for number, (label, swept, variant) in enumerate(experiment.variants):
            keys = {"setting": label, "sweep": swept} if swept else {}
            yield Setting(variant, keys, f"settings/{number}/" if swept else "")


@dataclass
class Outputs:
    """What is written once all the work is done."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    tables: list[pd.DataFrame] = field(default_factory=list)
    pictures: dict[str, Tensor] = field(default_factory=dict)
    captions: dict[str, Any] = field(default_factory=dict)
    recovered: dict[str, Tensor] = field(default_factory=dict)
    recovered_names: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Record] = field(default_factory=dict)
    headings: list[dict[str, str]] = field(default_factory=list)

    def keep(self, setting: Setting, name: str, record: Record) -> None:
        self.files[setting.folder + name] = record

    def add(
        self,
        setting: Setting,
        defence: str,
        overhead: float,
        result: Result,
        ids: Tensor,
        threat: int | None,
        place: int,
        marks: Sequence[str] | None,
    ) -> dict[str, Any]:
        """Add the row of the model at `place` under the threat number `threat`, and return it."""
        row = {**setting.keys, "defence": defence, **result.summary(), "overhead": overhead}
        if result.threat:
            row["oblivious"] = row["oblivious"] or row["robust"]
        printed = setting.experiment.published.get(row.get("setting", ""), [])
        if threat is not None and threat + 1 < len(printed) == len(setting.experiment.threats) + 1:
            cells = [printed[column].split("/") for column in (0, threat + 1)]
            if all(place < len(cell) for cell in cells):
                row["published"] = [cell[place].strip() for cell in cells]
        keys: dict[str, Any] = {key: row[key] for key in ("setting", "defence") if key in row}
        keys |= {"threat": threat_name(result.threat), "id": ids.numpy()}
        own = result.samples.drop(columns="id", errors="ignore")
        own = own if marks is None else own.assign(**{FINGERPRINT: marks})
        self.tables.append(pd.concat([pd.DataFrame(keys), own], axis=1))
        self.rows.append(row)
        return row

    def write(self, run: Run) -> dict[str, Any]:
        Record(self.pictures, self.captions).write(run.output(EXAMPLES))
        if self.recovered:
            Record(self.recovered, self.recovered_names).write(run.output(RECOVERED))
        run.write_samples(pd.concat(self.tables))
        for name, record in self.files.items():
            record.write(run.output(name))
        about = {
            key: list(dict.fromkeys(each[key] for each in self.headings))
            for key in self.headings[0]
        }
        return {"about": applicable(about, self.rows), "rows": self.rows}
