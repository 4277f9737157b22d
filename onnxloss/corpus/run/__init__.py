"""Score a corpus a chunk at a time, keep the scores, and choose among the records."""
