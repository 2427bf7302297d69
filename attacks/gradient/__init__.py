"""Bounded attacks that follow the surrogate's gradient."""

from . import basic, apgd, transfer, features  # isort: skip

__all__ = ["apgd", "basic", "features", "transfer"]
