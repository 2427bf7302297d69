"""Loading components from installed packages and from the user's files."""

import sys
import traceback
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from ..errors import HarnessError, describe
from ..keys import digest
from .code import local_files, pinned
from .components import remove


def load_plugins(files: Iterable[Path] = ()) -> None:
    """Register everything installed, and the files as they are now."""
    _load_entry_points()
    paths = dict.fromkeys(file.expanduser().resolve() for file in files)
    for path in paths:
        if not path.is_file():
            raise HarnessError(f"The plugin {path} is not a file.")
        try:
            _load_file(path)
        except Exception as error:
            frames = [
                each for each in traceback.extract_tb(error.__traceback__) if Path(each.filename) in pinned
            ]
            where = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else path
            raise HarnessError(f"The plugin failed to load ({where}). {describe(error)}") from error


@cache
def _load_entry_points() -> None:
    # Built-ins go first, so that a clash of names is blamed on the newcomer.
    points = sorted(
        entry_points(group="harness.plugins"), key=lambda point: not point.module.startswith("harness.")
    )
    for point in points:
        try:
            point.load()
        except Exception as error:
            raise HarnessError(
                f"The installed plugin {point.value} failed to load. {describe(error)}"
            ) from error


def _load_file(path: Path) -> None:
    files = local_files(path, "", Path.read_bytes)
    pinned.update(files)
    remove(lambda component: component.code.path in files)
    for file in files.keys() - {path}:
        name = ".".join(file.relative_to(path.parent).with_suffix("").parts).removesuffix(".__init__")
        _finder.modules[name] = file
        sys.modules.pop(name, None)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # The file's own name could be that of any other module.
    spec = _spec(f"harness_plugin_{digest(str(path))}", path)
    sys.modules[spec.name] = module = module_from_spec(spec)
    _PinnedLoader(spec.name, str(path)).exec_module(module)


class _PinnedLoader(SourceFileLoader):
    """Runs the bytes that were hashed. Cached bytecode misses an edit of equal size within a second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(pinned[Path(self.path)], self.path, "exec", dont_inherit=True)


class _PinnedFinder(MetaPathFinder):
    def __init__(self) -> None:
        self.modules: dict[str, Path] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return _spec(fullname, self.modules[fullname]) if fullname in self.modules else None


def _spec(name: str, path: Path) -> ModuleSpec:
    spec = spec_from_file_location(name, path, loader=_PinnedLoader(name, str(path)))
    assert spec is not None
    return spec


_finder = _PinnedFinder()
