"""Whether requirements are met: intervals, decisions, and both in plain words."""
