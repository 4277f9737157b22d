"""Reading, writing and resuming corpora."""
