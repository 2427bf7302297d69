"""Attacks that sample from a diffusion prior."""

from . import aca, advad, advdiff, advdiffuser, diff_pgd, diffattack, natadiff, resample, scoreadv, trail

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
]
