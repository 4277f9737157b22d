"""Whole jobs as users name them, put together from the layers below."""
