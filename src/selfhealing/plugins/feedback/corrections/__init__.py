"""The built-in corrections of a picture, and the chain that applies them by the measured error."""
