"""`python -m selfhealing`."""

from selfhealing.cli.main import main

main()
