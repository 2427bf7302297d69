"""The papers' own figures. They never enter the store, a ranking or a report."""

import tomllib
from importlib.resources import files
from typing import NamedTuple

import pandas as pd


class Published(NamedTuple):
    paper: str
    title: str
    note: str
    figures: pd.DataFrame


def published_tables() -> list[Published]:
    tables = tomllib.loads(files(__package__).joinpath("published.toml").read_text("utf-8"))["table"]
    return [
        Published(
            each["paper"], each["title"], each["note"], pd.DataFrame(each["rows"], columns=each["columns"])
        )
        for each in tables
    ]
