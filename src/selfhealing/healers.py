"""What a modality that is healed in a way of its own builds on."""

from selfhealing.harness.healing.healed import OuterControl
from selfhealing.harness.healing.healer import FittingData, Healer
from selfhealing.harness.healing.held_out import HeldOut
from selfhealing.harness.healing.settings import HealSettings

__all__ = ["FittingData", "HealSettings", "Healer", "HeldOut", "OuterControl"]
