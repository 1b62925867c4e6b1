"""Claims about learning under requirements."""
