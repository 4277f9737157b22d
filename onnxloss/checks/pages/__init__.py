"""Results as web pages, and as the summary of a CI job."""
