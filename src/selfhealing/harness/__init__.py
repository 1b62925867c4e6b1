"""Everything that drives plugins: the registry, healing, evaluation, runs and reports."""
