"""Opening a workspace, and reading and writing its image files."""

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event
from sqlalchemy.exc import DatabaseError, IntegrityError

from ..errors import HarnessError
from ..keys import digest_bytes
from . import DATABASE, workspace_path
from .schema import REVISION


class NoResults(HarnessError):
    """Nothing has been stored in the workspace."""


class Workspace:
    def __init__(self, path: str | Path | None = None, *, create: bool = False) -> None:
        self.path = workspace_path(path)
        file = self.path / DATABASE
        if create:
            self.path.mkdir(parents=True, exist_ok=True)
        elif not file.is_file():
            raise NoResults(
                f"There are no results in {self.path}. Start with `harness run`, or give --workspace."
            )
        self.engine = _connect(file)
        with self.connect() as connection:
            tables = connection.exec_driver_sql("SELECT name FROM sqlite_master").scalars().all()
            if tables and "alembic_version" not in tables:
                raise HarnessError(f"{file} is another program's database.")
            revision = (
                connection.exec_driver_sql("SELECT * FROM alembic_version").scalar() if tables else None
            )
        if revision != REVISION:
            from .migrations import upgrade

            upgrade(self.engine, file, revision)

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """A connection whose writes are committed together at the end."""
        try:
            with self.engine.begin() as connection:
                yield connection
        except IntegrityError:
            raise
        except DatabaseError as error:
            raise HarnessError(f"{self.path / DATABASE} cannot be used: {error.orig}.") from error

    def image_path(self, image: str) -> Path:
        return self.path / "images" / image[:2] / f"{image}.png"

    def read_image(self, image: str) -> bytes:
        path = self.image_path(image)
        if not path.is_file() or digest_bytes(png := path.read_bytes()) != image:
            raise HarnessError(
                f"The stored image {path} is missing or damaged. Restore it, or use a new workspace."
            )
        return png

    def write_image(self, png: bytes) -> str:
        """Store the file whole or not at all, and return its name. Do this before a row names it."""
        image = digest_bytes(png)
        path = self.image_path(image)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f"{uuid.uuid4().hex}.partial")
            with partial.open("wb") as file:
                file.write(png)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        return image


def _connect(file: Path) -> Engine:
    # The journal mode stays the default: cluster homes are often on NFS, where WAL is unsafe.
    engine = create_engine(
        URL.create("sqlite", database=str(file)), connect_args={"timeout": 60}, poolclass=NullPool
    )

    @event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: sqlite3.Connection, record: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return engine
