"""Attacks that sample from a diffusion prior."""

from . import trail, trail_lora, scoreadv, resample  # isort: skip
from . import aca, advad, advdiff, advdiffuser, diff_pgd, diffattack, natadiff

__all__ = [
    "aca",
    "advad",
    "advdiff",
    "advdiffuser",
    "diff_pgd",
    "diffattack",
    "natadiff",
    "resample",
    "scoreadv",
    "trail",
    "trail_lora",
]
