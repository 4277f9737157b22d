"""Text to requests, requests to batches, losses to totals."""
