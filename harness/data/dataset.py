"""A labelled list of image files."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Item(NamedTuple):
    id: str
    """The path within the dataset, without the extension."""
    path: Path | None
    """None if a table names an image that is not there. That matters only if its row is selected."""
    label: int
    target: int | None = None


@dataclass(frozen=True)
class Dataset:
    items: list[Item]
    class_count: int
    """How many classes a target may be drawn from."""
    classes: tuple[str, ...] | None = None
    """The names of the user's own classes. None where labels are the victims' own output numbers."""
    has_photos: bool = True
