"""The built-in defenses. Importing a module registers what it holds."""

from . import squeezing

__all__ = ["squeezing"]
