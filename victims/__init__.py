"""The built-in victims. Importing a module registers what it holds."""

from . import imagenet

__all__ = ["imagenet"]
