"""Dynamics whose constants are fitted to the log of a real service."""

from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from selfhealing._internal.tables.encoding import column_key
from selfhealing.api.errors import InputError
from selfhealing.api.options import Plugin, UserPath
from selfhealing.api.retention import DynamicsFit, Influx, State
from selfhealing.datasets.frames import read_frame
from selfhealing.plugins.dynamics import likelihood
from selfhealing.plugins.dynamics.log import ROLES, Counts, counted

_FORMS: dict[str, likelihood.Estimator] = {
    "bernoulli": likelihood.bernoulli,
    "word-of-mouth": likelihood.word_of_mouth,
}
_NEEDED = ("has a right prediction", "has a wrong prediction", "leaves early enough to come back")


class FromLog(Plugin):
    """A CSV, Excel or Parquet file has a row for each user in each period that they took part.

    - `user`, `group`: The user's id, and their group, which may not change.
    - `period`: A whole number, or a date with the year first. Each distinct period is one step.
    - `right`: Whether the prediction was right: true or false, yes or no, 1 or 0.

    The rows show who stayed. An optional column `stayed` adds that for the last period.

    A log may have 100 groups and 10,000 periods. The run fits `bernoulli` and `word-of-mouth` by
    maximum likelihood, and keeps the one with the better Bayesian information criterion unless you
    set `form`.

    If a likelihood ratio test at 1% shows that the groups differ, each gets its own constants, and
    must have the same name in the table. A group in which nobody had a right prediction, a wrong
    one or a chance to come back keeps those of the whole log. A group's first density is the share
    of all its users in the log who take part in the first period, unless you set `start`.

    The constants have 95% bootstrap intervals. To rank the policies, each policy's models are
    deployed unchanged under 20 of the bootstrap's sets of constants, among the held-out
    users. The run warns you if the log doesn't follow the fitted form, or if a
    policy reaches accuracies that the log never shows. The fit assumes that, within a group, the
    predictions and nothing else caused users to leave.
    """

    path: UserPath
    """The file. A relative path counts from the experiment file."""
    form: Literal["best", "bernoulli", "word-of-mouth"] = "best"
    """The dynamics to fit. `best` fits both, and chooses by the Bayesian information criterion."""
    user: str = "user"
    """The column of user ids."""
    period: str = "period"
    """The column of periods: whole numbers, or dates with the year first."""
    group: str = "group"
    """The column of groups."""
    right: str = "right"
    """The column that says whether the prediction was right."""
    stayed: str = "stayed"
    """The column, if there is one, that says whether the user took part in the next period."""
    sheet: str | None = None
    """The Excel sheet, if several have these columns."""
    encoding: str = "utf-8-sig"
    """The encoding of a text file."""
    resamples: int = Field(default=200, ge=20, le=10_000)
    """Bootstrap fits, which give the intervals."""
    influx: tuple[Influx, ...] = ()
    """Scheduled arrivals, each with a `step`, a `group` and a `share` of its absent users."""

    def fit(self) -> DynamicsFit:
        counts, random = self._counts(), np.random.default_rng(0)
        forms = list(_FORMS) if self.form == "best" else [self.form]
        fits = {form: likelihood.by_groups(_FORMS[form], counts, random) for form in forms}
        form = min(fits, key=lambda name: fits[name].criterion(counts))
        best, start = fits[form], dict(zip(counts.groups, counts.start.tolist(), strict=True))
        shared = replace(self._bootstrapped(form, counts, best.shared, random), start=start)
        if not best.own:
            return shared
        by_group = {
            name: self._bootstrapped(form, counts.of_group(number), best.own[number], random)
            if number in best.own
            else shared
            for number, name in enumerate(counts.groups)
        }
        dispersion = likelihood.dispersion(counts, best.joined(counts))
        return replace(shared, by_group=by_group, dispersion=dispersion)

    def step(self, state: State, right: Tensor, groups: Tensor, random: torch.Generator) -> State:
        if self._fitted.by_group:
            raise InputError("the log's groups behave differently: use each one's from fit()")
        return self._fitted.dynamics.step(state, right, groups, random)

    def _bootstrapped(
        self, form: str, counts: Counts, best: likelihood.Estimate, random: np.random.Generator
    ) -> DynamicsFit:
        others = [
            _FORMS[form](likelihood.resampled(counts, best, random), random, best)
            for _ in range(self.resamples)
        ]
        dynamics, *resamples = (
            each.dynamics.model_copy(update={"influx": self.influx}) for each in (best, *others)
        )
        seen = counts.accuracy[counts.trials[:2].sum(0) > 0]
        accuracies = float(seen.min()), float(seen.max())
        return DynamicsFit(dynamics, resamples, accuracies, likelihood.dispersion(counts, best))

    @cached_property
    def _fitted(self) -> DynamicsFit:
        return self.fit()

    def _counts(self) -> Counts:
        names = {role: getattr(self, role) for role in ROLES}
        is_optional = self.stayed == type(self).model_fields["stayed"].default
        wanted = [name for role, name in names.items() if role != "stayed" or not is_optional]
        try:
            frame = read_frame(self.path, wanted, self.encoding, self.sheet)
            if is_optional and column_key(self.stayed) not in map(column_key, frame.columns):
                del names["stayed"]
            counts = counted(frame, names)
            for trials, needed in zip(counts.trials, _NEEDED, strict=True):
                if not trials.any():
                    raise InputError(f"no user {needed}, so the constants can't be fitted")
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        return counts
