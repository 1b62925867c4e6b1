"""Users' models, data, labels and threats, read into checked values."""
