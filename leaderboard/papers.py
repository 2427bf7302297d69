"""The papers' own figures, kept apart from everything measured."""

import pandas as pd
import streamlit as st

from harness.papers.published import published_tables

from .widgets import choose, download


def show() -> None:
    st.title("Reported in the papers")
    st.warning(
        "These figures are as their authors report them. They were not measured here, and cannot be compared "
        "with the other pages: the images and checkpoints differ, and their rates appear to include images "
        "that were wrong before any attack."
    )
    tables = {f"{each.paper}, {each.title}": each for each in published_tables() if each.rows}
    chosen = tables[choose("Table", list(tables), "table")]
    st.text(chosen.note)
    figures = chosen.figures.map(lambda value: "–" if pd.isna(value) else str(value))
    st.dataframe(figures, hide_index=True, height="content")
    download(chosen.figures, "reported-by-the-authors")
