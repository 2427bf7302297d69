"""The built-in victims. Importing a module registers what it holds."""

from . import imagenet, clip, vision_language, robust, faces, by_location  # isort: skip

__all__ = ["by_location", "clip", "faces", "imagenet", "robust", "vision_language"]
