"""What the plugins and the harness share and is no contract, by subject."""
