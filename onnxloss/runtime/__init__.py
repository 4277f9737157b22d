"""Providers and sessions: runs one batch through a body and a head."""
