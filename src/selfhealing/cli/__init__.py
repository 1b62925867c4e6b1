"""The `selfhealing` command: one thin module per subcommand."""
