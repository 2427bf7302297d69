"""Bounded attacks that follow the surrogate's gradient."""

from . import basic

__all__ = ["basic"]
