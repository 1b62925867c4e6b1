"""What a long loop reports as it goes: its progress, and its checkpoints."""
