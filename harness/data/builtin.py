"""The datasets that have a name."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import distribution
from pathlib import Path

from .. import registry
from ..errors import HarnessError
from .dataset import Dataset, Item
from .layouts import from_rows
from .tables import read_csv

log = logging.getLogger(__name__)

NIPS17_URL = (
    "https://raw.githubusercontent.com/yuyang-long/SSA/c955cf07c8372bfc4e9f17e647042e027f9f3b1d/dataset/"
)
NIPS17_TABLE_SHA256 = "3ab57da7939df5e6e57e0dfe93b0ea3362bf9d440c2a0c2b6377814d25be18b9"
_IMAGENET_CLASSES = 1000


@registry.dataset("sample")
def sample(rows: slice) -> Dataset:
    """The 20 labelled ImageNet photos that come with Foolbox."""
    folder = Path(str(distribution("foolbox").locate_file("foolbox/data")))
    photos = sorted(folder.glob("imagenet_*.jpg"))
    return Dataset(
        [Item(path.stem, path, int(path.stem.split("_")[2])) for path in photos], _IMAGENET_CLASSES
    )


@registry.dataset("nips17")
def nips17(rows: slice) -> Dataset:
    """The 1,000 Flickr photos of the NIPS 2017 adversarial competition, with the organisers' labels.

    Only the rows asked for are downloaded, at about 0.17 MB each. `images.csv` credits each author.
    """
    import pooch

    folder = pooch.os_cache("adversarial-harness") / "nips17"
    pooch.get_logger().setLevel(logging.WARNING)

    def fetch(name: str, sha256: str | None = None) -> Path:
        try:
            return Path(pooch.retrieve(NIPS17_URL + name, sha256, fname=Path(name).name, path=folder))
        except (OSError, ValueError) as error:
            raise HarnessError(
                f"nips17 cannot be downloaded ({name}: {type(error).__name__}). "
                "Pass a folder with images.csv and images/ as the dataset instead."
            ) from error

    table = fetch("images.csv", NIPS17_TABLE_SHA256)
    listed = read_csv(table)
    paths = {row.id: folder / f"{row.id}.png" for row in listed}
    if missing := [f"images/{row.id}.png" for row in listed[rows] if not paths[row.id].exists()]:
        log.info("Downloading %d images of nips17 to %s.", len(missing), folder)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch, missing))
    return replace(from_rows(listed, paths, table), class_count=_IMAGENET_CLASSES)
