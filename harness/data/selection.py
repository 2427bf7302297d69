"""The images of one run: which rows of a dataset, at what size, towards which targets."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from PIL import Image

from .. import registry
from ..errors import HarnessError, describe, some
from ..keys import VERSIONS, digest, digest_file
from .dataset import Dataset, Item
from .images import decode, fit, to_png
from .layouts import read_dataset

Input = TypeVar("Input")
Output = TypeVar("Output")


class Sample(NamedTuple):
    id: str
    path: Path | None
    identity: str
    """Of the image alone. Its randomness comes from this."""
    label: int
    target: int | None

    @property
    def key(self) -> str:
        return digest(self.identity, self.label, self.target)


@dataclass(frozen=True)
class Selection:
    name: str
    source: str
    classes: tuple[str, ...] | None
    samples: list[Sample]
    offset: int
    size: int
    crop: bool

    @cached_property
    def key(self) -> str:
        return digest(self.name, self.classes, self.offset, [sample.key for sample in self.samples])

    @property
    def has_photos(self) -> bool:
        return self.samples[0].path is not None

    def clean_png(self, sample: Sample, size: tuple[int, int] | None = None) -> bytes:
        size = size or (self.size, self.size)
        return to_png(
            fit(decode(sample.path), size, self.crop) if sample.path else Image.new("RGB", size, "grey")
        )


def open_dataset(dataset: str, rows: slice) -> tuple[str, str, Dataset]:
    """Its name, where it came from, and its contents."""
    path = Path(dataset).expanduser().resolve()
    if dataset not in registry.everything("dataset") and path.exists():
        return (path if path.is_dir() else path.parent).name, str(path), read_dataset(path)
    if Path(dataset).name != dataset:
        raise HarnessError(f"The dataset {path} does not exist.")
    named = registry.find("dataset", dataset)
    return dataset, dataset, named.function(rows, **named.defaults)


def select(
    dataset: str, *, offset: int, limit: int | None, size: int, crop: bool, target_seed: int | None
) -> Selection:
    """`target_seed` is None in an untargeted run."""
    rows = slice(offset, limit and offset + limit)
    name, source, contents = open_dataset(dataset, rows)
    if not (items := contents.items[rows]):
        raise HarnessError(
            f"{source} has {len(contents.items)} images, so none are left after the first {offset}."
        )

    def sample(item: Item) -> Sample:
        if item.path is None and contents.has_photos:
            raise HarnessError(f"{item.id} is listed in {source}, but has no image file")
        identity = digest(item.id, item.path and digest_file(item.path), size, crop, VERSIONS["decoding"])
        target = None if target_seed is None else _target(item, contents.class_count, target_seed)
        return Sample(item.id, item.path, identity, item.label, target)

    return Selection(name, source, contents.classes, check_each(sample, items), offset, size, crop)


def _target(item: Item, class_count: int, seed: int) -> int:
    if item.target == item.label or class_count < 2:
        raise HarnessError(f"{item.id} has no target other than its true class")
    if item.target is not None:
        return item.target
    return (item.label + 1 + int(digest(seed, item.id, "target"), 16) % (class_count - 1)) % class_count


def check_each(function: Callable[[Input], Output], images: Sequence[Input]) -> list[Output]:
    """The function's result for each image, or one error that names all those with a problem."""
    problems: list[str] = []

    def attempt(image: Input) -> list[Output]:
        try:
            return [function(image)]
        except (HarnessError, FileNotFoundError, PermissionError) as error:
            problems.append(describe(error))
            return []

    with ThreadPoolExecutor(4) as pool:
        results = [result for outcome in pool.map(attempt, images) for result in outcome]
    if problems:
        listed = some(sorted(problems), 10, "\n  ")
        raise HarnessError(f"{len(problems)} of {len(images)} images cannot be used:\n  {listed}")
    return results
