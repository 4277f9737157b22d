"""From scored records to files."""
