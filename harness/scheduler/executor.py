"""Running jobs. Another executor, on other processes or machines, needs only the same `run`."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Protocol

import torch

from ..errors import HarnessError, describe
from .jobs import Job, Picture, Result, Work
from .loader import Loader

log = logging.getLogger(__name__)

Chunk = list[tuple[Picture, Result]]


class Executor(Protocol):
    def run(self, job: Job, pictures: Iterable[Picture], batch_size: int) -> Iterator[Chunk]:
        """A result for every picture, chunk by chunk and in any order. Pictures are read as needed."""


class InProcess:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def run(self, job: Job, pictures: Iterable[Picture], batch_size: int) -> Iterator[Chunk]:
        waiting, work = iter(pictures), None
        while chunk := list(islice(waiting, batch_size)):
            work = work or job.prepare(self._loader)
            results, fitted = _isolating_failures(work, chunk)
            if fitted < len(chunk):
                log.warning("Out of memory. Going on with batches of %d.", batch_size := fitted)
            yield list(zip(chunk, results, strict=True))


def _isolating_failures(work: Work, pictures: Sequence[Picture]) -> tuple[list[Result], int]:
    """The results, and the largest batch that memory allowed. A batch that raises is split in two."""
    try:
        return work(pictures), len(pictures)
    except HarnessError:
        raise
    except Exception as error:
        if len(pictures) == 1:
            return [{"error": describe(error)}], 1
        out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    # Outside the handler, whose traceback would keep the failed batch's tensors alive.
    half = (len(pictures) + 1) // 2
    (first, fitted), (second, _) = (
        _isolating_failures(work, part) for part in (pictures[:half], pictures[half:])
    )
    return first + second, fitted if out_of_memory or fitted < half else len(pictures)
