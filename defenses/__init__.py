"""The built-in defenses. Importing a module registers what it holds."""

from . import diffpure, hu, nrp, randomised, sid, squeezing, super_resolution

__all__ = ["diffpure", "hu", "nrp", "randomised", "sid", "squeezing", "super_resolution"]
