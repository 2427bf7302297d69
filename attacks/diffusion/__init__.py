"""Unbounded attacks that sample from a diffusion prior."""

from . import resample, trail

__all__ = ["resample", "trail"]
