"""Sessions and providers: runs one batch."""
