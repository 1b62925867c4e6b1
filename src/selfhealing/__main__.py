"""`python -m selfhealing`."""

from selfhealing.cli.main import in_own_process

in_own_process()
