"""What healing from a reference and storing a reference both measure on a model's states."""
