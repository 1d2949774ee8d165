"""`sayso init`, which asks questions, tests each answer and only then writes the settings."""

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
from sayso.cli.setup.interview import Interview, heading
from sayso.config import loader
from sayso.config.schema import DOTENV_DRAFT
from sayso.runtime.core.errors import Invalid


def run(
    config: Path | None,
    given: Mapping[str, str | None],
    *,
    asking: bool,
    force: bool,
    checking: bool,
) -> None:
    logging.basicConfig(handlers=[logging.NullHandler()])  # Problems are shown as findings.
    sys.stdin = sys.stdin or io.StringIO()  # A service manager may have closed stdin.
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
        if not force:
            interview.confirm_replacing_secrets()
        earlier = loader.load(path) if adding else None
        interview.choose_workspace(earlier.workspaces if earlier else {})
        interview.choose_coding_agent(earlier)
        if not force:  # The coding agent's model may have brought another key.
            interview.confirm_replacing_secrets()
        if path.exists() and not (existed or force):  # The file was created during the questions.
            answers.confirm_replacing(f"{path}, keeping a copy of it")
        interview.write(adding=adding)
    except (typer.Abort, KeyboardInterrupt):
        note = "\nStopped. Your settings are as they were."
        if answers.draft.exists():
            note += f" The answers so far are in {answers.draft}, for the next `sayso init`."
        if not sys.stdin.isatty():
            note += " If the input ran out: --yes asks nothing."
        sys.exit(note)
    option = f" --config {shlex.quote(str(config))}" if config else ""
    heading("Next")
    say(f"  sayso serve{option}    starts it, and prints a link to the chat page")
    say(f"  sayso doctor{option}   checks it all again, at any time")
    if any(name.startswith("channels.") for name in interview.tables):
        say("The start gives you a code. Send that to your bot in private, and you are its admin.")


def _wants_to_add(path: Path, answers: Answers) -> bool:
    if not answers.asking:
        answers.confirm_replacing(f"{path}, keeping a copy of it")
    say(f"{path} exists. You can add to it, or replace it and keep a copy.")
    choice = answers.choose(("add", "replace", "stop"), "stop")
    if choice == "stop":
        raise typer.Abort
    return choice == "add"


def _platforms_in(path: Path) -> set[str]:
    """The platforms that the file itself configures, without those that only a variable adds."""
    channels = loader.load(path).channels
    named = {k.lower(): v for k, v in tomllib.loads(loader.read(path)).items()}.get("channels", ())
    return {channel.type for name, channel in channels.items() if name in named}
