"""What is particular to each provider."""
