"""The built-in attacks. Importing a module registers what it holds."""

from . import diffusion, gradient, noise

__all__ = ["diffusion", "gradient", "noise"]
