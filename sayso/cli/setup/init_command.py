"""`sayso init`: ask, try each answer, and only then write."""

import io
import logging
import os
import shlex
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path

import typer

from sayso.cli.output import say
from sayso.cli.setup.answers import Answers
from sayso.cli.setup.interview import MODEL, Interview, heading
from sayso.config import loader
from sayso.config.sources import DOTENV_DRAFT
from sayso.runtime.core.errors import Invalid


def run(
    config: Path | None,
    given: Mapping[str, str | None],
    *,
    asking: bool,
    force: bool,
    checking: bool,
) -> None:
    logging.basicConfig(handlers=[logging.NullHandler()])  # Each fault is a finding instead.
    sys.stdin = sys.stdin or io.StringIO()  # A service manager may leave it closed.
    path = config or loader.DEFAULT_FILE
    if path.is_dir():
        raise Invalid(f"{path} is a folder. Name a file, such as {path / loader.DEFAULT_FILE}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise Invalid(f"{path.absolute().parent} cannot be written. Run this in another folder.")
    answers = Answers(path.with_name(DOTENV_DRAFT), given, asking=asking)
    interview = Interview(path, answers, checking=checking)
    try:
        if answers.known:
            say("Your answers from last time are filled in. Enter keeps each.")
        adding = (existed := path.exists()) and not force and _wants_to_add(path, answers)
        if not adding:
            interview.choose_model()
        interview.choose_channels(_platforms_in(path) if adding else set())
        if path.exists() and not (existed or force):  # It has appeared since we began.
            answers.allow(f"{path}, keeping a copy of it")
        interview.write(force=force, adding=adding)
    except (typer.Abort, KeyboardInterrupt):
        note = "\nStopped. Your settings are as they were."
        if answers.draft.exists():
            note += f" The answers so far are in {answers.draft}, for the next `sayso init`."
        sys.exit(note + " If the input ran out: --yes asks nothing." * (not sys.stdin.isatty()))
    option = f" --config {shlex.quote(str(config))}" if config else ""
    heading("Next")
    say(f"  sayso serve{option}    starts it, and prints a link to the chat page")
    say(f"  sayso doctor{option}   checks it all again, at any time")
    if interview.tables.keys() - {MODEL}:
        say("The start gives you a code. Send that to your bot in private, and you are its admin.")


def _wants_to_add(path: Path, answers: Answers) -> bool:
    if not answers.asking:
        answers.allow(f"{path}, keeping a copy of it")
    say(f"{path} exists. You can add a chat platform to it, or replace it and keep a copy.")
    way = answers.choose(("add", "replace", "stop"), "stop")
    if way == "stop":
        raise typer.Abort
    return way == "add"


def _platforms_in(path: Path) -> set[str]:
    """Those that the file itself names, and not just a variable."""
    channels = loader.load(path).channels
    named = {k.lower(): v for k, v in tomllib.loads(loader.read(path)).items()}.get("channels", ())
    return {one.type for name, one in channels.items() if name in named}
