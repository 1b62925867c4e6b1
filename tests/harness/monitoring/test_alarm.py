"""The e-detector, against its recursion and its stated rate."""

import pytest
import torch

import selfhealing as sh
from selfhealing._internal.monitoring.profile import Profile
from selfhealing.harness.monitoring.alarm import Alarm, Detector

DRAWS = {
    "normal": lambda count: torch.randn(count, 30),
    "heavy tails": lambda count: torch.randn(count, 30) / torch.rand(count, 1).sqrt(),
    "rare categories": lambda count: (torch.rand(count, 30) < 0.01).float(),
}


def profile_of(features):
    at_one_site = torch.zeros(30).long()
    return Profile.of(features, torch.zeros(len(features)).long(), at_one_site, at_one_site == 0)


def arguments(profile, features):
    count = len(features)
    return *profile.coordinates(features, torch.zeros(count).long()), torch.arange(count)


@pytest.mark.parametrize("clean", [100, 1000])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_false_alarms_keep_the_stated_rate(draw, clean):
    """A tenth of these streams may have one."""
    alarms = 0
    for _ in range(30):
        profile = profile_of(draw(clean))
        alarms += bool(Alarm(profile, 10_000).update(*arguments(profile, draw(1000))))
    assert alarms <= 3


def test_no_bettor_expects_to_gain_on_clean_samples():
    detector = Detector(profile := profile_of(torch.randn(1000, 30)), 1000)
    parts = (arguments(profile, torch.randn(64, 30))[:2] for _ in range(200))
    factors = torch.cat([detector._gains(*part) for part in parts]).exp()
    assert 0.5 < factors.mean(0).min() <= factors.mean(0).max() <= 1


def test_a_batch_gives_what_the_cusum_recursion_gives_sample_by_sample():
    profile = profile_of(torch.randn(500, 30))
    samples = arguments(profile, torch.randn(64, 30) + 0.4 * (torch.arange(64) >= 30)[:, None])
    evidence, onsets = Detector(profile, 1e30).update(*samples)
    single, wealth, starts = Detector(profile, 1e30), torch.zeros(1), torch.zeros(1)
    for row in range(64):
        starts = torch.where(wealth <= 0, row, starts)
        wealth = wealth.clamp(min=0) + single._gains(*(x[row : row + 1] for x in samples[:2]))[0]
        assert evidence[row] == pytest.approx(float(wealth.exp().mean().log()), abs=1e-3)
        assert onsets[row] == starts[wealth.argmax()]


def test_an_alarm_says_when_the_shift_began_and_ends_with_it(table):
    monitor = sh.Monitor(table.model, table.clean)
    for row in torch.cat([table.rows(100)[0], table.drifted(40)[0]]).split(1):
        assert monitor(row).equal(table.model(row))
        status = monitor.status()
    assert status.alarm
    assert abs(status.since - 100) <= 5
    assert 100 < monitor.events[0].position < 112
    monitor(table.rows(150)[0])
    assert not monitor.status().alarm
    assert [event.kind for event in monitor.events] == ["alarm", "end"]


def test_a_few_wild_samples_raise_no_alarm(table):
    monitor, x = sh.Monitor(table.model, table.clean), table.rows(1000)[0]
    x[100], x[400], x[700:702] = torch.nan, 1e30, -1e9
    monitor(x)
    assert not monitor.events


def test_a_change_in_the_mix_of_classes_is_told_from_damage(table):
    monitor, (x, y) = sh.Monitor(table.model, table.clean), table.rows(6000)
    monitor(x[y == 0])
    status = monitor.status()
    assert (status.alarm, status.class_mix_changed, status.fault) == (False, True, None)
    assert "mix of classes" in status.cause


@pytest.mark.parametrize(("spacing", "alarms"), [(1, True), (40, False)])
def test_spacing_makes_repeated_frames_safe(spacing, alarms, table):
    monitor = sh.Monitor(table.model, table.clean, spacing=spacing)
    monitor(table.rows(100)[0].repeat_interleave(40, 0))
    assert bool(monitor.events) == alarms
    monitor(table.drifted(30)[0].repeat_interleave(40, 0))
    assert monitor.status().alarm
