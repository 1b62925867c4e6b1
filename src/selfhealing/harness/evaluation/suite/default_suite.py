"""The default suite on one shard: the exact gradient first, then other kinds of attack.

The suite starts with the model's exact gradient. A short run breaks the easy samples. Each survivor
is then paired with its wrong classes, and only pairs that are close to breaking go on to longer
runs and restarts. That attack is `cascade`. Under L0 and patches it is `sparse`, which also
searches for the values to change, by gradient and at random, then sweeps the levels between the
bounds, and takes several times as long. A value moves across its whole range there, so short runs
on softened gradients come before it. Where a table's categories may change it is `categories`,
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
from selfhealing.api.attack import Attack, ScoreBased, Target
from selfhealing.api.modality import Finding
from selfhealing.api.tasks import Classes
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
_FEWEST_TRIED = 4
_WIDER_TRIAL = 4
"""With the user's own attacks a trial is a kind's only round, so it is this many times as wide."""
_UNBOUNDED_SAMPLES = 8
_UNBOUNDED_RANGE = 20
"""Without bounds, this many times the largest input value stands for the whole range."""
_REACH = {"quick": 1.0, "standard": 1.5, "thorough": 3.0}
"""A sample is in reach if its gap to the boundary is within this many times a round's gain."""
_GAIN_QUANTILE = 0.95
"""That gain is nearly the largest. A sample that gained more goes by its own."""
_PATIENCE = {"quick": 0, "standard": 0, "thorough": 2}
"""How many more rounds may break nothing before a kind stops."""
_EXTRA_PATIENCE = 2
"""Further such rounds for a kind that has shown its worth, unless the effort is quick."""
_BLACK_BOX_SHARE = 0.04
"""If scores alone break this share of what gradients left, all survivors get long searches."""
_MOST_ROUNDS = 30
_FEW_VALUES = 16
"""With no more values than this in a sample, every survivor is swept."""
_ESTIMATED_GROUPS = 256
"""The groups of values whose slopes are estimated apart, for a model that gives only scores."""


@dataclass
class Suite:
    """Attacks one shard with every kind of attack that may break further samples.

    With `chosen` attacks, only they and transfer count, and the trials merely report.
    """

    judge: Judge
    region: Region
    survey: Survey
    chosen: Sequence[Attack] | None
    effort: Effort

    def __post_init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """By kind: the samples that it broke after others failed, and the survivors it met."""
        self._broken: Counter[str] = Counter()
        """By view or contender: the samples that it broke."""
        self._widest = dict.fromkeys(trials.KINDS, 0.0)
        """By kind: the widest gap to the boundary that it closed after others failed."""
        self._met = {kind: torch.zeros_like(self.judge.right) > 0 for kind in trials.KINDS}
        """By kind: whether each sample has met it."""

    def run(self) -> None:
        """Attack through the exact gradient, then through substitutes, then by the other kinds."""
        survey = self.survey
        exact, *others = survey.views
        if self.region.attack == "sparse" and self.chosen is None:
            self._open_sparse_search()
        if survey.shortcut and self.chosen is None:
            self._attack(survey.shortcut, None)
        if survey.scores_only and self.chosen is None:
            self._attack_by_estimates(exact)
        else:
            self._attack(exact, trials.EXACT if survey.differentiable else None)
        self._exact_sufficed = not len(self.judge.alive)
        for view in others:
            if view.always or (self.chosen is not None and not survey.sound):
                self._attack(view, trials.SUBSTITUTE)
        if len(self.judge.alive):
            for contender in self._contenders():
                self._pursue(contender)
        self._count_survivors()

    def test_unbounded(self) -> None:
        """Attack a few survivors with a budget that covers every input. None should survive."""
        judge = self.judge
        rows = judge.alive[:_UNBOUNDED_SAMPLES]
        region = self.region[rows]
        # With some values fixed, or one class to reach, no adversarial input need exist.
        plain_ball = type(region) is Region and region.norm.order
        any_wrong_class = type(judge.criterion) is Classes
        if not (len(rows) and plain_ball and any_wrong_class) or self.survey.scores_only:
            return
        low, high = region.bounds or (0, _UNBOUNDED_RANGE * float(region.centre.abs().max()))
        region = replace(region, radius=region.size(torch.zeros_like(region.centre) + high - low))
        attack, left = default_attack(region, "quick"), torch.ones_like(rows, dtype=torch.bool)
        for view in filter(None, (self.survey.shortcut, *self.survey.views)):
            if left.any():
                labels = judge.labels[rows][left]
                propose = partial(attack.propose, view.target, region[left], labels)
                points = guarded(attack_name(attack), propose)
                left[left.clone()] = judge.outcome(points, labels).right > 0.5
        self.counts["unbounded survivors"] = int(left.sum())

    def findings(self) -> list[Finding]:
        """Return what probing found, which masking mattered, and what couldn't be tried."""
        survey, by_luck = self.survey, luck(len(self.region))
        findings = list(survey.findings)
        if not self._exact_sufficed:
            findings += survey.doubts
        for view in survey.views:
            if view.finding and self._broken[view.name] > by_luck:
                findings.append(view.finding)
        if self.chosen is None and self.counts[trials.SOFTENED] > by_luck:
            findings.append(masked("it holds only for very short steps", trials.SOFTENED))
        if survey.failures and not self._exact_sufficed:
            causes = "; ".join(f"{name} ({cause})" for name, cause in survey.failures.items())
            message = f"These ways to attack failed to run: {causes}."
            findings.append(Finding("view-failed", message))
        return findings

    def _open_sparse_search(self) -> None:
        """Break what short runs on softened gradients can, which spares the long search those."""
        judge, target, last_gain = self.judge, self._softenable(), -1
        for number in range(_MOST_ROUNDS):
            if target is None or number - last_gain > trials.OPENING_PATIENCE[self.effort]:
                return
            for name, softening in trials.SPARSE_OPENINGS.items():
                if not len(rows := judge.alive):
                    return
                region, labels = self.region[rows], judge.labels[rows]
                survivors = Survivors(region, labels, region.centre, number, 0.0, blind=False)
                run = partial(trials.opening_run, target, *softening, survivors)
                source = f"sparse (softened, {name})"
                if judge.submit(source, rows, guarded(source, run)):
                    last_gain = number

    def _attack_by_estimates(self, exact: View) -> None:
        """Run the gradient attack on slopes that are estimated from scores."""
        estimated = Estimated.of(exact.target, self.region, _ESTIMATED_GROUPS, blind=True)
        view = View("estimated gradient", estimated)
        self._attack(view, trials.ESTIMATED, "standard" if self.effort == "thorough" else "quick")
        # Slopes of whole groups are too coarse to vouch for the survivors.
        if not self.survey.black_box or self._free_values > _ESTIMATED_GROUPS:
            self.counts[trials.ESTIMATED] += self._broken[view.name]

    def _attack(self, view: View, kind: str | None, effort: str | None = None) -> None:
        """Run the chosen or the default attacks through `view`, on every survivor."""
        effort = effort or self.effort
        attacks = self.chosen or [default_attack(self.region, effort)]
        if self.chosen is None and effort == "thorough" and self.region.norm.order:
            attacks = [*attacks, build("attack", "apgd")]
        for attack in attacks:
            if not len(rows := self.judge.alive):
                return
            source = attack_name(attack) + (f" ({view.name})" if view.name else "")
            # Indexing copies, so an attack that works in place can't move the judge's inputs.
            region, labels = self.region[rows], self.judge.labels[rows]
            points = guarded(source, partial(attack.propose, view.target, region, labels))
            self._broken[view.name] += self.judge.submit(source, rows, points)
            by_scores = isinstance(attack, ScoreBased) and not attack.uses_gradients
            if kind and not by_scores:
                self._met[kind][rows] = True

    def _count_survivors(self) -> None:
        judge, alive = self.judge, self.judge.alive
        self.counts["survivors"] = len(alive)
        if self.survey.scores_only:
            self.counts["flat"] = int((judge.margins == judge.clean.margins)[alive].sum())
        for kind, met in self._met.items():
            self.counts[f"met {kind}"] = int(met[alive].sum())

    def _contenders(self) -> Iterator[Contender]:
        """Yield the other kinds, the cheapest first, so that each leaves less to the next."""
        survey, exact = self.survey, self.survey.views[0]
        yield from self._softened_contenders()
        for view in survey.views:
            if self.chosen is None and not view.always:
                run = partial(trials.substitute_run, view.target, exact.target.rough, self.effort)
                yield Contender(view.name, trials.SUBSTITUTE, run)
        if survey.differentiable:
            yield Contender("more steps", trials.EXACT, partial(trials.more_steps, exact.target))
        scores = next((view for view in survey.views if view.name == "logits"), exact).target
        run = partial(trials.random_search, scores, self.effort)
        yield Contender("square", trials.RANDOM, run, everyone=True)
        run = partial(trials.estimated_run, scores)
        yield Contender("estimated gradient", trials.ESTIMATED, run)
        if self.chosen is not None or self.region.attack != "sparse":  # which sweeps by itself
            small = self._free_values <= _FEW_VALUES
            yield Contender("sweep", trials.SWEPT, partial(trials.sweep, scores), everyone=small)

    def _softenable(self) -> Target | None:
        """Return the view that has broken the most, if softening it gives a gradient."""
        survey = self.survey
        if survey.black_box or not len(self.judge.alive):
            return None
        best = max(survey.views, key=lambda view: self._broken[view.name] if view.always else 0)
        target = survey.watchable if best is survey.views[0] and survey.watchable else best.target
        probe = softened(target.forward, width=0.2, layers=99)
        health = survey.health(trials.SOFTENED, probe, self.region[self.judge.alive[:2]])
        return None if health is None or health.zero == 1 else target

    def _softened_contenders(self) -> Iterator[Contender]:
        if (target := self._softenable()) is None:
            return
        for name, (layers, widths) in trials.SOFTENINGS.items():
            run = partial(trials.softened_run, target, layers, widths)
            yield Contender(f"softened, {name}", trials.SOFTENED, run, everyone=layers == 1)

    def _pursue(self, contender: Contender) -> None:
        """Give one kind of attack its trial, and further rounds for as long as they may pay."""
        judge, idle_rounds, share_broken = self.judge, 0, 0.0
        everyone = contender.everyone and self.chosen is None and self.effort != "quick"
        rows = judge.alive if everyone else self._trial_rows()
        for number in range(_MOST_ROUNDS):
            if not len(rows):
                return
            before, is_trial = judge.margins[rows], number == 0
            blind = self._black_box_wins or not self.survey.sound
            region, labels, worst = self.region[rows], judge.labels[rows], judge.points[rows]
            survivors = Survivors(region, labels, worst, number, share_broken, blind)
            fell = self._run_round(contender, survivors, rows)
            if self.chosen is not None:
                return
            idle_rounds = 0 if fell or is_trial else idle_rounds + 1
            share_broken = fell / len(rows)
            gains = (judge.margins[rows] - before).nan_to_num(0, 0, 0)
            closed = -before[judge.right[rows] == 0].nan_to_num(0, 0, 0)
            self._widest[contender.kind] = max([self._widest[contender.kind], *closed.tolist()])
            blind_trial = blind and is_trial
            rows = self._next_rows(contender.kind, rows, gains, fell, idle_rounds, blind_trial)
        self.counts["cut short"] += fell

    def _next_rows(
        self, kind: str, rows: Tensor, gains: Tensor, fell: int, idle_rounds: int, blind_trial: bool
    ) -> Tensor:
        """Choose the samples of a kind's next round, from what its last gained on `rows`.

        `blind_trial` says that the last round was the trial, on a model whose gradients fail.
        """
        judge, alive = self.judge, self.judge.alive
        # A random model's gains are mostly luck, and with several labels there is no gap.
        gains_measured = not judge.random and judge.criterion.decisive
        # Those that would cross the boundary if they gained as much again always go on.
        would_cross = (judge.right[rows] > 0) & (judge.margins[rows] + gains > 0)
        closing = rows[would_cross] if gains_measured else rows[:0]
        # Where search beats gradients, no margin found so far says how near a sample is.
        search_wins = kind == trials.RANDOM and self._black_box_wins
        gradient_works = kind not in trials.BY_SCORES and self.counts[kind] > 1
        patience = _PATIENCE[self.effort]
        if (gradient_works or search_wins) and self.effort != "quick":
            patience += _EXTRA_PATIENCE
        if idle_rounds > patience:
            return closing
        costly = kind in (trials.ESTIMATED, trials.SWEPT)
        if search_wins or (blind_trial and not costly) or (fell and not gains_measured):
            return alive

        reach = _REACH[self.effort] * float(gains.quantile(_GAIN_QUANTILE))
        if gradient_works and self.effort != "quick":
            # A restart gains nothing on most samples, and much on a few.
            reach = max(reach, self._widest[kind])
        in_reach = int((judge.margins[alive] >= (-reach if gains_measured else 0)).sum())
        fewest = 0
        if fell or blind_trial:  # a trial's worth, and two more for each sample that just fell
            fewest += _FEWEST_TRIED + 2 * fell
        if gradient_works:  # it has broken several, so it is worth three trials more
            fewest += 3 * _FEWEST_TRIED
        chosen: Tensor = torch.cat([judge.nearest_misses(max(in_reach, fewest)), closing]).unique()
        return chosen

    @property
    def _free_values(self) -> int:
        """The number of a sample's values that may change."""
        return int((self.region.box[0] < self.region.box[1]).any(0).sum())

    @property
    def _black_box_wins(self) -> bool:
        """Whether scores alone have broken more of what gradients left than luck explains."""
        broken = sum(self.counts[kind] for kind in trials.BY_SCORES)
        return broken > max(1, _BLACK_BOX_SHARE * (broken + len(self.judge.alive)))

    def _run_round(self, contender: Contender, survivors: Survivors, rows: Tensor) -> int:
        """Run one round, and return how many samples fell, or would have if the trials counted."""
        judge, name = self.judge, contender.name
        points = guarded(name, partial(contender.propose, survivors))
        if self.chosen is None:
            fell = judge.submit(name, rows, points)
        else:
            _, _, fell = judge.examine(name, rows, points)
        self._broken[name] += fell
        self.counts[contender.kind] += fell
        self._met[contender.kind][rows] = True
        return fell

    def _trial_rows(self) -> Tensor:
        """Choose the nearest misses, the samples that have moved least, and some at random."""
        judge, alive = self.judge, self.judge.alive
        count = max(_FEWEST_TRIED, int(_TRIED * len(alive)))
        if self.chosen is not None:
            count *= _WIDER_TRIAL
        stalled = (judge.margins - judge.clean.margins)[alive].argsort(stable=True)[: count // 2]
        drawn = torch.randperm(len(alive))[: count // 2].to(alive.device)
        nearest = judge.nearest_misses(count)
        rows: Tensor = torch.cat([nearest, alive[stalled], alive[drawn]]).unique()
        return rows


def attack_name(attack: object) -> str:
    """Return the attack's registered name, or else that of its class."""
    return str(describe("attack", attack)["name"]).rpartition(":")[2].rpartition(".")[2]
