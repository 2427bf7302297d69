"""Wrappers that own preprocessing, weight loading, and the tuned execution path."""
