"""Generate texts for evaluation, many at a time. Start with loop.py."""
