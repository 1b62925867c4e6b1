"""Random damage of many kinds, which healing learns from when no threat is named."""
