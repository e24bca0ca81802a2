"""Checks that any provider can be put through."""
