"""From a table's raw columns to features."""
