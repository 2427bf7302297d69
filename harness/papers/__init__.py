"""ScoreAdv's and TRAIL's experiments: a config for each, their figures, and the two side by side."""

from pathlib import Path

CONFIGS = {path.stem: path for path in sorted(Path(__file__).with_name("configs").glob("*.toml"))}
