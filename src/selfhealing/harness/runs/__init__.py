"""What every kind of run shares: experiment files, the run folder and the runner."""
