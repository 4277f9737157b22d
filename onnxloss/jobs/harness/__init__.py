"""lm-evaluation-harness: our backend for it, and the `eval` job."""
