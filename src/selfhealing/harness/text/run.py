"""Running a robustness experiment on texts: fine-tune, heal, attack, and write the results."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from selfhealing.api.reader import Reader
from selfhealing.api.text import Rewriter, Texts, TextSource, TextSplits
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.guard import seeded
from selfhealing.harness.healing.files import behaviour, from_record, to_record
from selfhealing.harness.healing.fitting import Fitting
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.registry import build
from selfhealing.harness.robustness.experiment import UNDEFENDED
from selfhealing.harness.robustness.outputs import Outputs, Setting
from selfhealing.harness.runs.folder import Run
from selfhealing.harness.storage import Record, Store
from selfhealing.harness.text import measures
from selfhealing.harness.text.evaluate import FixedResult, check_labels, started
from selfhealing.harness.text.experiment import TextDefence, TextRobustness
from selfhealing.harness.text.fit import fit_text
from selfhealing.harness.text.labels import columns_by_name
from selfhealing.harness.text.pooling import pooled
from selfhealing.harness.text.settings import TextThreat
from selfhealing.harness.training import train_once


@dataclass(frozen=True)
class _Fitted:
    name: str
    reader: Reader
    store: Store
    overhead: float = 1.0


def run_text(experiment: TextRobustness, run: Run) -> dict[str, Any]:
    out, latest = Outputs(), dict[str, Fitting]()
    for setting in Setting.each(experiment):
        _Study(setting, run, out).work(latest)
    return out.write(run)


class _Study:
    def __init__(self, setting: Setting[TextRobustness], run: Run, out: Outputs) -> None:
        self.setting, self.experiment, self.run, self.out = setting, setting.experiment, run, out
        experiment, data = self.experiment, self.experiment.data.texts()
        with seeded(experiment.seed):
            self.reader = experiment.model.reader(data.classes, experiment.trainer is not None)
        self.reader.model.to(run.device).eval()
        self.data = self._matched(data)
        self.test = self._subset(self.data.test, experiment.samples)
        self.fixed = {
            t.settings["label"]: self._fixed(t.data) for t in experiment.threats if t.data
        }

    def _matched(self, data: TextSplits) -> TextSplits:
        names = self.reader.names
        return data.relabelled(columns_by_name(data.classes, names, data.ordered), names)

    def _subset(self, texts: Texts, count: int | None) -> Texts:
        return texts if count is None else texts.split(count, self.experiment.seed)[0]

    def _fixed(self, source: TextSource) -> Texts:
        return self._subset(self._matched(source.texts()).test, self.experiment.samples)

    def work(self, latest: dict[str, Fitting]) -> None:
        experiment, reader = self.experiment, self.reader
        vocabulary = (
            reader.tokenizer.get_vocab(),
            reader.encode(self.test.texts[:64]),
            reader.longest,
        )
        if (trainer := experiment.trainer) is not None:
            attack = partial(build, "attack", protocol=Rewriter)
            train = partial(trainer.fine_tune, reader, self.data.train, attack)
            train_once(reader.model, train, experiment.seed, trainer, self.data.train, vocabulary)
            self.out.keep(self.setting, "model.safetensors", Record(reader.model.state_dict()))
        check_labels(reader, self.data.test)
        store = self.run.store.within(
            reader.model, vocabulary, behaviour(reader.model, None)[0].half()
        )
        fitted = [_Fitted(UNDEFENDED, reader, store)]
        fitted += [self._fitted(defence, store, latest) for defence in experiment.defences]
        for column, threat in enumerate(experiment.threats):
            baseline = self._started(fitted[0], threat, None)()
            defended = [self._started(system, threat, baseline) for system in fitted[1:]]
            own = [baseline, *(result() for result in defended)]
            results = pooled([(each.reader, each.store) for each in fitted], own)
            for place, (system, result) in enumerate(zip(fitted, results, strict=True)):
                ids = self.fixed.get(threat.settings["label"], self.test).ids
                row = self.out.add(
                    self.setting, system.name, system.overhead, result, ids, column, place
                )
                if not isinstance(healed := system.reader.model, Healed):
                    row["oblivious"] = asdict(baseline.robust)
                else:
                    row["fit"] = healed.summary()
                    if threat.attacks:
                        row["layers"] = measures.error_by_layer(
                            reader, healed, self.test.texts, own[place]
                        )
                        row["texts"] = measures.examples(result, reader.names)

    def _fitted(self, defence: TextDefence, store: Store, latest: dict[str, Fitting]) -> _Fitted:
        reader, seed = self.reader, self.experiment.seed
        fitting = self._subset(self.data.train, self.experiment.fit_samples)
        scope = store.within(defence.model_copy(update={"name": ""}), fitting, seed)
        record = scope.fetch(
            lambda: to_record(
                fit_text(reader.model, fitting, reader.tokenizer, defence, seed, latest)
            )
        )
        self.out.keep(self.setting, defence.file, record)
        healed = from_record(record, reader.model)
        ratio = partial(measures.overhead, reader, healed, self.test.texts)
        overhead = scope.fetch(lambda: Record(notes={"ratio": ratio()}), "overhead").notes["ratio"]
        return _Fitted(
            defence.title, replace(reader, model=healed), scope.within(record.tensors), overhead
        )

    def _started(
        self, system: _Fitted, threat: TextThreat, baseline: Result | None
    ) -> Callable[[], Result]:
        label = threat.settings["label"]
        measure = partial(
            started,
            system.reader,
            threat=threat,
            seed=self.experiment.seed,
            store=system.store,
            label=f"Attacking {system.name}: {label}",
        )
        if threat.data is None:
            return measure(self.test, baseline=baseline)
        fixed, ordinary = measure(self.fixed[label], baseline=baseline), measure(self.test)
        return lambda: FixedResult(**vars(fixed()), ordinary=ordinary().clean)
