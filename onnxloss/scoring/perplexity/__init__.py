"""One figure for a corpus, by one of several definitions."""
