"""Long sweeps and timings. Each has a make target."""
