"""Tables and the self-contained HTML page."""
