"""What is particular to masked models: pseudo-log-likelihoods, and their batches."""
