"""What a modality that is healed in a way of its own builds on."""

from selfhealing.api.closed_loop import OuterControl
from selfhealing.api.fitting_data import FittingData
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.held_out import HeldOut
from selfhealing.harness.healing.healer import Healer

__all__ = ["FittingData", "HealSettings", "Healer", "HeldOut", "OuterControl"]
