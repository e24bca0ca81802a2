"""Finds providers, splits a graph among them, and runs the parts."""
