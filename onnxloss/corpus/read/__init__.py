"""From what a user names to records."""
