"""A digest of what a network computes, so that stored results are reused only for the same one."""

import dis
import hashlib
import inspect
import logging
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.keys import digest
from .foreign import Foreign

# With these, answers can come from somewhere that no digest sees.
_ELSEWHERE = {
    *("socket", "http", "urllib", "urllib3", "requests", "httpx", "httpx2", "aiohttp", "grpc"),
    *("tritonclient", "subprocess", "ctypes", "openai", "anthropic", "boto3", "botocore", "ray"),
    *("onnxruntime", "openvino", "tensorrt", "tensorflow", "keras", "jax", "jaxlib", "sklearn"),
}
_READING = {"open", "load", "load_file", "loadtxt", "read_text", "read_bytes", "environ", "getenv", "globals"}
_PLAIN = (bool, int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic, np.dtype)
_PLAIN_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_NOT_COMPUTED = {"training", "_is_full_backward_hook", "_compiled_call_impl", "__dict__", "__weakref__"}


class _Unseen(Exception):
    pass


def fingerprint(model: object, settings: object, with_code: bool) -> str | None:
    """Of every array that the model holds, or None if it may get its answers from elsewhere.

    `with_code` adds its architecture: plain attributes, the user's code and all that it names, and the
    versions of libraries. It is then also None wherever something cannot be followed.
    """
    walk = _Walk(with_code)
    try:
        walk.visit(model)
    except (_Unseen, RecursionError):
        return None
    return digest(walk.state.hexdigest(), settings)


class _Walk:
    def __init__(self, with_code: bool) -> None:
        self.state, self._with_code = hashlib.sha256(), with_code
        self._seen: dict[int, tuple[int, object]] = {}
        self._in_code = 0

    def visit(self, thing: Any) -> None:
        if thing is None or thing is ... or isinstance(thing, _PLAIN + _PLAIN_TORCH):
            return self._describe(repr(thing))
        if not isinstance(thing, tuple):
            if id(thing) in self._seen:
                return self._describe(f"again {self._seen[id(thing)][0]}")
            self._seen[id(thing)] = len(self._seen), thing  # kept alive, so that its id stays its own
        if isinstance(thing, Tensor | np.ndarray):
            return self._weigh(thing)
        # Without `with_code`, code is followed only to see whether it reaches elsewhere.
        is_code = isinstance(thing, FunctionType | type)
        self._in_code += is_code
        for each in self._inside(thing):
            self.visit(each)
        self._in_code -= is_code
        return self._describe("end")

    def _inside(self, thing: Any) -> Iterator[object]:
        if isinstance(thing, Foreign):
            if (known := thing.fingerprint()) is None:
                raise _Unseen
            self.state.update(known.encode())
        elif isinstance(thing, ModuleType):
            yield _library(thing.__name__)
        elif isinstance(thing, type):
            yield from self._class(thing)
        elif isinstance(thing, FunctionType):
            yield from self._function(thing)
        elif isinstance(thing, MethodType):
            yield from (thing.__func__, thing.__self__)
        elif isinstance(thing, partial):
            yield from (thing.func, thing.args, thing.keywords)
        elif isinstance(thing, property | staticmethod | classmethod):
            yield thing.fget if isinstance(thing, property) else thing.__func__
        elif inspect.isroutine(thing) or isinstance(thing, np.ufunc):
            owner = getattr(thing, "__self__", None)
            yield from (_library(getattr(thing, "__module__", None) or ""), thing.__name__, owner)
        elif isinstance(thing, list | tuple):
            yield from thing
        elif isinstance(thing, set | frozenset):
            yield from sorted(thing, key=repr)
        elif isinstance(thing, dict):
            yield from thing.items()
        elif not isinstance(thing, logging.Logger):
            yield from self._instance(thing)

    def _instance(self, thing: object) -> Iterator[object]:
        yield type(thing)
        if isinstance(thing, torch.jit.ScriptModule):
            self._unsure()
            yield thing.state_dict()
        elif isinstance(thing, nn.Module):
            for name, value in vars(thing).items():
                # Hooks are keyed by a counter that runs through the process.
                if name.endswith("_hooks") and isinstance(value, Mapping):
                    yield from value.values()
                elif name not in _NOT_COMPUTED and "_hooks_" not in name:
                    yield name, value
            if type(thing).__module__.startswith("torch.ao."):  # quantised weights are packed out of sight
                yield [each for each in thing.state_dict().values() if isinstance(each, Tensor | tuple)]
        elif hasattr(thing, "__dict__") and not hasattr(thing, "__slots__") and vars(thing):
            if self._with_code or not _library(type(thing).__module__):
                yield vars(thing)
        else:
            self._unsure()

    def _class(self, kind: type) -> Iterator[object]:
        yield kind.__qualname__
        if library := _library(kind.__module__):
            yield from (library, kind.__module__)
            return
        yield from kind.__bases__
        for name, member in vars(kind).items():
            # What a constructor did shows in the instance.
            if name in ("__call__", "__getattr__") or not (name.startswith("__") or name == "_abc_impl"):
                yield name, member

    def _function(self, function: FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that was never assigned
                yield [cell.cell_contents]
        if library := _library(function.__globals__.get("__name__", "")):
            yield from (library, function.__module__, function.__qualname__)
            return
        yield from (function.__defaults__, function.__kwdefaults__)
        codes = list(_codes(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        if _READING.intersection(names):
            self._unsure()
        for code in codes:
            constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
            yield code.co_code, code.co_names, constants
            for step in dis.get_instructions(code):
                if step.opname == "IMPORT_NAME" and not _library(step.argval):
                    self._unsure()
        yield from _named(function.__globals__, names, set())

    def _weigh(self, array: Tensor | np.ndarray[Any, Any]) -> None:
        if self._in_code and not self._with_code:
            return
        if isinstance(array, Tensor) and (nn.parameter.is_lazy(array) or array.is_meta):
            raise _Unseen
        self.state.update(f"{array.dtype}{tuple(array.shape)}".encode())
        if isinstance(array, Tensor):
            plain = array.dequantize() if array.is_quantized else array.detach().to_dense()
            self.state.update(plain.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif array.dtype.hasobject:
            self.visit(array.tolist())
        else:
            self.state.update(array.tobytes())

    def _describe(self, text: str) -> None:
        if self._with_code:
            self.state.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    def _unsure(self) -> None:
        if self._with_code:
            raise _Unseen


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _named(space: Mapping[str, object], names: list[str], entered: set[str]) -> Iterator[object]:
    """What these names stand for, here and in the user's modules that they lead to."""
    for name in filter(space.__contains__, names):
        yield name, (value := space[name])
        if isinstance(value, ModuleType) and not _library(value.__name__) and value.__name__ not in entered:
            yield from _named(vars(value), names, entered | {value.__name__})


def _library(module: str) -> str | None:
    """The installed library that a module belongs to, with its version. None for the user's own code."""
    top = module.partition(".")[0]
    if top in _ELSEWHERE and module != "urllib.parse":
        raise _Unseen
    if top in sys.stdlib_module_names or top == "harness":
        return top
    package = sys.modules.get(top)
    version, file = getattr(package, "__version__", None), getattr(package, "__file__", None)
    return f"{top} {version}" if version and file and _is_installed(file) else None


@cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(sysconfig.get_path("purelib")) or path.parent.parent.name.endswith("-packages")
