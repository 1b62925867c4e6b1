"""The claims of chapters 2 to 4 of the dissertation: closed-loop control of a network."""
