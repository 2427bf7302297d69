"""Rates, intervals, tables and figures, from the store alone. Nothing here imports torch."""
