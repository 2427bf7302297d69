"""The `harness` command as a process of its own."""

import atexit
import gc
from threading import Timer

_SECONDS_OF_IMPORTS = 8


def start() -> None:
    # Imports make a million objects that stay. Searching them for garbage, then and at exit,
    # is a quarter of a short run.
    gc.disable()
    timer = Timer(_SECONDS_OF_IMPORTS, gc.enable)
    timer.daemon = True
    timer.start()
    atexit.register(gc.freeze)

    from .cli import main

    main()


if __name__ == "__main__":
    start()
