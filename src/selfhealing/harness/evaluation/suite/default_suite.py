"""The default suite on one shard: the exact gradient first, then other kinds of attack.

The suite starts with the model's exact gradient. A short run breaks the easy samples. Each survivor
is then paired with its wrong classes, and only pairs that are close to breaking go on to longer
runs and restarts. That attack is `cascade`. Under L0 and patches it is `sparse`, which also
searches for the values to change, by gradient and at random, then sweeps the levels between the
bounds, and takes several times as long. Where a table's categories may change it is `categories`,
which tries up to 1,024 combinations of them at once, and goes through the columns in blocks if
there are more.

A gradient can be right for a short step and useless across the whole budget, or be missing for some
inputs. So each of these kinds of attack gets a trial. The first two need PyTorch or TorchScript,
and the others only scores.

- Softened gradients: Each activation's slope is averaged over nearby values, so that a unit that is
  off still shows whether it could be switched on. The softening is then taken away in stages.
- Substitute gradients: The gradient is averaged over nearby inputs, or passed through a step that
  has none.
- Random search: Random patches are kept if they lower the model's lead (Andriushchenko et al.,
  2020).
- Gradients estimated from scores: Groups of values are moved up and down by the whole budget.
  Values that have no gradient are probed first.
- Sweeps of single values: Each value is set to evenly spaced levels of its range, which finds a
  failure that lies inside the region. Many values are tried in groups, and the worst group is
  halved.

The softened gradient and the random search are tried on every survivor. The others are tried on the
nearest misses, on the samples that have moved least, and on some at random. A kind then goes on to
every sample that is within reach of what it gained, and for as long as it breaks any, up to 30
rounds. A gradient that has broken several keeps every sample that is no further from the boundary
than one of those was. If scores alone break more than 4% of what gradients left, all survivors
also get fresh searches of 1,500 and 5,000 queries. `result.checked` says in a sentence how many
survivors met each kind.

Samples go in shards of up to 512, so the attacks' memory doesn't grow with their number. The shards
are drawn by the samples' content, so their order doesn't count, except for a model with several
inputs. Running out of device memory halves the batch. Where the hardware has bfloat16, the search
uses it if the gradient stays much the same.

The same seed gives the same result on the same hardware, with the same number of threads. On CUDA,
cuDNN is held to deterministic kernels. Some other CUDA operations add in no fixed order, so for
exact repeats also call `torch.use_deterministic_algorithms(True)`. Give it `warn_only=True` if the
model has a layer without a deterministic backward pass, such as adaptive pooling.

With `attacks` of the user's own, the other kinds still get one short trial each. What they break is
left out of `robust`, but makes the result untrusted. `effort` goes to those attacks that have such
an option. An argument that would have no effect is refused, such as `effort` with `pgd` alone, or
`rho` with a corruption.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from selfhealing._internal.registry.lookup import build, describe
from selfhealing.api.attack import Attack, ScoreBased
from selfhealing.api.criterion import Criterion
from selfhealing.api.modality import Finding
from selfhealing.api.threat import Region
from selfhealing.harness.evaluation.judge import Judge, guarded
from selfhealing.harness.evaluation.settings import Effort
from selfhealing.harness.evaluation.suite import trials
from selfhealing.harness.evaluation.suite.estimates import Estimated
from selfhealing.harness.evaluation.suite.findings import luck
from selfhealing.harness.evaluation.suite.softening import softened
from selfhealing.harness.evaluation.suite.trials import Contender, Survivors, default_attack
from selfhealing.harness.evaluation.suite.views import Survey, View, masked

_TRIED = 1 / 24
"""The share of the survivors that a trial takes as the nearest misses. Half as many again are
those whose margin has moved least, since a missing gradient shows there, and as many at random."""
_FEWEST_TRIED, _UNBOUNDED = 4, 8
_REACH = {"quick": 1.0, "standard": 1.5, "thorough": 3.0}
"""A sample is in reach if its gap to the boundary is within this many times a round's gain."""
_GAIN_QUANTILE = 0.95
"""That gain is nearly the largest. A sample that gained more goes by its own."""
_PATIENCE = {"quick": 0, "standard": 0, "thorough": 2}
"""How many more rounds may break nothing before a kind stops. A gradient that has broken several
samples gets two more, unless the effort is quick."""
_BLACK_BOX_SHARE = 0.04
"""If scores alone break this share of what gradients left, all survivors get long searches."""
_MOST_ROUNDS = 30
_FEW_VALUES = 16
"""With no more values than this in a sample, every survivor is swept."""
_ESTIMATED_GROUPS = 256


@dataclass
class Suite:
    """With `chosen` attacks, only they and transfer count, and the trials merely report."""

    judge: Judge
    region: Region
    survey: Survey
    chosen: Sequence[Attack] | None
    effort: Effort

    def __post_init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """By kind: the samples that it broke after others failed, and the survivors it met."""
        self._broken: Counter[str] = Counter()
        self._widest = dict.fromkeys(trials.KINDS, 0.0)
        """By kind: the widest gap to the boundary that it closed after others failed."""
        self._met = {kind: torch.zeros_like(self.judge.right) > 0 for kind in trials.KINDS}

    def run(self) -> None:
        exact, *others = self.survey.views
        if self.survey.shortcut and self.chosen is None:
            self._attack(self.survey.shortcut, None)
        if self.survey.scores_only and self.chosen is None:
            estimated = Estimated.of(exact.target, self.region, _ESTIMATED_GROUPS, blind=True)
            effort = "standard" if self.effort == "thorough" else "quick"
            self._attack(View("estimated gradient", estimated), trials.ESTIMATED, effort)
            # Slopes of whole groups are too coarse to vouch for the survivors.
            if not self.survey.black_box or self._free_values > _ESTIMATED_GROUPS:
                self.counts[trials.ESTIMATED] += self._broken["estimated gradient"]
        else:
            self._attack(exact, trials.EXACT if self.survey.differentiable else None)
        self._exact_sufficed = not len(self.judge.alive)
        for view in others:
            if view.always or (self.chosen is not None and not self.survey.sound):
                self._attack(view, trials.SUBSTITUTE)
        for contender in self._contenders() if len(self.judge.alive) else ():
            self._pursue(contender)
        self.counts["survivors"] = len(alive := self.judge.alive)
        if self.survey.scores_only:
            self.counts["flat"] = int((self.judge.margins == self.judge.clean.margins)[alive].sum())
        for kind, met in self._met.items():
            self.counts[f"met {kind}"] = int(met[alive].sum())

    def test_unbounded(self) -> None:
        """Attack a few survivors with a budget that covers every input, as none should last."""
        judge, region = self.judge, self.region[rows := self.judge.alive[:_UNBOUNDED]]
        # With some values fixed, or one class to reach, no such input need exist.
        usual = type(region) is Region and type(judge.criterion) is Criterion and region.norm.order
        if not (len(rows) and usual) or self.survey.scores_only:
            return
        low, high = region.bounds or (0, 20 * float(region.centre.abs().max()))
        region = replace(region, radius=region.size(torch.zeros_like(region.centre) + high - low))
        attack, left = default_attack(region, "quick"), torch.ones_like(rows) > 0
        for view in filter(None, (self.survey.shortcut, *self.survey.views)):
            if left.any():
                part, labels = region[left], judge.labels[rows][left]
                points = guarded(
                    attack_name(attack), partial(attack.propose, view.target, part, labels)
                )
                left[left.clone()] = judge.outcome(points, labels).right > 0.5
        self.counts["unbounded survivors"] = int(left.sum())

    def findings(self) -> list[Finding]:
        """What probing found, which masking turned out to matter, and what couldn't be tried."""
        survey, few = self.survey, luck(len(self.region))
        found = [*survey.findings, *([] if self._exact_sufficed else survey.doubts)]
        found += [v.finding for v in survey.views if v.finding and self._broken[v.name] > few]
        if self.chosen is None and self.counts[trials.SOFTENED] > few:
            found.append(masked("it holds only for very short steps", trials.SOFTENED))
        if survey.failures and not self._exact_sufficed:
            causes = "; ".join(f"{name} ({cause})" for name, cause in survey.failures.items())
            found.append(Finding("view-failed", f"These ways to attack failed to run: {causes}."))
        return found

    def _attack(self, view: View, kind: str | None, effort: str | None = None) -> None:
        effort = effort or self.effort
        attacks = self.chosen or [default_attack(self.region, effort)]
        if self.chosen is None and effort == "thorough" and self.region.norm.order:
            attacks = [*attacks, build("attack", "apgd")]
        for attack in attacks:
            if len(rows := self.judge.alive):
                source = attack_name(attack) + (f" ({view.name})" if view.name else "")
                # Indexing copies, so an attack that works in place can't move the judge's inputs.
                given = view.target, self.region[rows], self.judge.labels[rows]
                points = guarded(source, partial(attack.propose, *given))
                self._broken[view.name] += self.judge.submit(source, rows, points)
                by_scores = isinstance(attack, ScoreBased) and not attack.uses_gradients
                if kind and not by_scores:
                    self._met[kind][rows] = True

    def _contenders(self) -> Iterator[Contender]:
        """The cheapest first, so that each leaves fewer samples to the next."""
        survey, exact = self.survey, self.survey.views[0]
        best = max(survey.views, key=lambda view: self._broken[view.name] * view.always)
        base = survey.watchable if best is exact and survey.watchable else best.target
        few = self.region[self.judge.alive[:2]]
        soft = softened(base.forward, 0.2, 99)
        state = None if survey.black_box else survey.health(trials.SOFTENED, soft, few)
        for name, (layers, widths) in trials.SOFTENINGS.items() if state and state.zero < 1 else ():
            run = partial(trials.graduated, base, layers, widths)
            yield Contender(f"softened, {name}", trials.SOFTENED, run, everyone=layers == 1)
        for view in survey.views if self.chosen is None else ():
            if not view.always:
                run = partial(trials.through, view.target, exact.target.rough, self.effort)
                yield Contender(view.name, trials.SUBSTITUTE, run)
        if survey.differentiable:
            yield Contender("more steps", trials.EXACT, partial(trials.continued, exact.target))
        scores = next((view for view in survey.views if view.name == "logits"), exact).target
        yield Contender(
            "square", trials.RANDOM, partial(trials.searched, scores, self.effort), everyone=True
        )
        yield Contender("estimated gradient", trials.ESTIMATED, partial(trials.estimated, scores))
        if self.chosen is not None or self.region.attack != "sparse":  # which sweeps by itself
            small = self._free_values <= _FEW_VALUES
            yield Contender("sweep", trials.SWEPT, partial(trials.swept, scores), small)

    def _pursue(self, contender: Contender) -> None:
        judge, idle, yielded = self.judge, 0, 0.0
        everyone = contender.everyone and self.chosen is None and self.effort != "quick"
        rows = judge.alive if everyone else self._tried()
        for number in range(_MOST_ROUNDS):
            if not len(rows):
                return
            before, blind = judge.margins[rows], self._black_box_wins or not self.survey.sound
            given = self.region[rows], judge.labels[rows], judge.points[rows]
            fell = self._round(contender, Survivors(*given, number, yielded, blind), rows)
            if self.chosen is not None:
                return
            idle, yielded = 0 if fell or not number else idle + 1, fell / len(rows)
            gains = (judge.margins[rows] - before).nan_to_num(0, 0, 0)
            closed = -before[judge.right[rows] == 0].nan_to_num(0, 0, 0)
            self._widest[contender.kind] = max([self._widest[contender.kind], *closed.tolist()])
            rows = self._next(contender, rows, gains, fell, idle, blind and not number)
        self.counts["cut short"] += fell

    def _next(
        self, contender: Contender, rows: Tensor, gains: Tensor, fell: int, idle: int, blind: bool
    ) -> Tensor:
        """The samples of the next round, after `idle` rounds in a row that broke none."""
        judge, alive = self.judge, self.judge.alive
        # A random model's gains are mostly luck, and with several labels there is no gap.
        measured = not judge.random and judge.criterion.decisive
        closing = rows[(judge.right[rows] > 0) & (judge.margins[rows] + gains > 0) & measured]
        # Where search beats gradients, no margin found so far says how near a sample is.
        stubborn = contender.kind == trials.RANDOM and self._black_box_wins
        proven = contender.kind not in trials.BY_SCORES and self.counts[contender.kind] > 1
        if idle > _PATIENCE[self.effort] + 2 * (proven or stubborn) * (self.effort != "quick"):
            return closing
        costly = contender.kind in (trials.ESTIMATED, trials.SWEPT)
        if stubborn or (blind and not costly) or (fell and not measured):
            return alive
        reach = _REACH[self.effort] * float(gains.quantile(_GAIN_QUANTILE))
        if proven and self.effort != "quick":  # a restart gains nothing on most, and much on a few
            reach = max(reach, self._widest[contender.kind])
        near = int((judge.margins[alive] >= -reach * measured).sum())
        least = (_FEWEST_TRIED + 2 * fell) * (fell > 0 or blind) + 3 * _FEWEST_TRIED * proven
        chosen: Tensor = torch.cat([judge.nearest_misses(max(near, least)), closing]).unique()
        return chosen

    @property
    def _free_values(self) -> int:
        return int((self.region.box[0] < self.region.box[1]).any(0).sum())

    @property
    def _black_box_wins(self) -> bool:
        broken = sum(self.counts[kind] for kind in trials.BY_SCORES)
        return broken > max(1, _BLACK_BOX_SHARE * (broken + len(self.judge.alive)))

    def _round(self, contender: Contender, batch: Survivors, rows: Tensor) -> int:
        judge, name = self.judge, contender.name
        points = guarded(name, partial(contender.propose, batch))
        if self.chosen is None:
            fell = judge.submit(name, rows, points)
        else:
            fell = judge.examine(name, rows, points)[2]
        self._broken[name] += fell
        self.counts[contender.kind] += fell
        self._met[contender.kind][rows] = True
        return fell

    def _tried(self) -> Tensor:
        judge, alive = self.judge, self.judge.alive
        count = max(_FEWEST_TRIED, int(_TRIED * len(alive))) * (1 if self.chosen is None else 4)
        stalled = (judge.margins - judge.clean.margins)[alive].argsort(stable=True)[: count // 2]
        drawn = torch.randperm(len(alive))[: count // 2].to(alive.device)
        rows: Tensor = torch.cat(
            [judge.nearest_misses(count), alive[stalled], alive[drawn]]
        ).unique()
        return rows


def attack_name(attack: object) -> str:
    return str(describe("attack", attack)["name"]).rpartition(":")[2].rpartition(".")[2]
