"""The built-in attacks. Importing a module registers what it holds."""

from . import adapters, diffusion, gradient, noise

__all__ = ["adapters", "diffusion", "gradient", "noise"]
