"""What is particular to encoder-decoder models: sources and targets, and their batches."""
