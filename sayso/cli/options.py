"""The options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", help="The settings file. Default: ./sayso.toml, if it exists."),
]
