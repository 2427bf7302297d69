"""Unrestricted attacks that change only colours. kornia is imported when one runs, to keep `list` quick."""

from . import sae, recoloradv, cadv, colorfool, ncf  # isort: skip

__all__ = ["cadv", "colorfool", "ncf", "recoloradv", "sae"]
