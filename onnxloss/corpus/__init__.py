"""Reading, writing and resuming corpora. One entry of a corpus is a record here, and a "row" to the user."""
