"""Ask the questions of `sayso init`. Each answer is saved at once, so stopping loses none."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import typer

from sayso.cli.setup.settings_files import write_file
from sayso.cli.setup.validators import one_of
from sayso.config import SettingsError
from sayso.config.loader import read
from sayso.runtime.core.errors import Invalid


class Answers:
    """The answers so far: from command-line options, from the person, and from an earlier draft."""

    def __init__(self, draft: Path, given: Mapping[str, str | None], *, asking: bool) -> None:
        self.draft, self.asking = draft, asking
        self.given = {key: value for key, value in given.items() if value is not None}
        self.known = _read_draft(draft) if asking and draft.exists() else {}

    def ask(
        self,
        key: str,
        question: str,
        default: str = "",
        *,
        validate: Callable[[str], str] = str,
        secret: bool = False,
        optional: bool = False,
    ) -> str:
        """Ask a question, and save the answer.

        A command-line option supplies the first answer. Enter keeps the previous answer or takes
        the default. If `validate` raises `ValueError`, its message is shown and the question is
        asked again. An `optional` question takes its default if piped input has run out.
        """
        default = self.known.get(key, default)
        while True:
            given = self.given.pop(key, None)
            if given is None:
                try:
                    given = _prompt(question, default, secret=secret) if self.asking else default
                except typer.Abort as stop:
                    has_run_out = isinstance(stop.__context__, EOFError) and not sys.stdin.isatty()
                    if not (optional and has_run_out):
                        raise
                    typer.echo()
                    given = default
            try:
                answer = validate(given.strip())
            except ValueError as error:
                if not self.asking:
                    raise SettingsError(f"{question}: {error} Nothing was written.") from None
                typer.secho(f"  {error}", fg="red")
                # A wrong answer must not be followed by a default that nobody chose.
                default, optional = "" if given == default else default, False
            else:
                self.save(key, answer)
                return answer

    def choose(self, choices: Sequence[str], default: str) -> str:
        """Ask what to do next. This answer is not saved."""
        while True:
            answer = _prompt(f"What now? ({', '.join(choices)})", default, secret=False)
            with contextlib.suppress(ValueError):
                return one_of(choices)(answer)

    def forget(self, *keys: str) -> None:
        self.known = {key: answer for key, answer in self.known.items() if key not in keys}

    def save(self, key: str, answer: str) -> None:
        self.known[key] = answer
        if self.asking:
            write_file(self.draft, json.dumps(self.known), mode=0o600)

    def confirm_replacing(self, change: str) -> None:
        """Ask for permission to replace something, and stop if it is not given."""
        if not self.asking:
            raise Invalid(f"This would replace {change}. Pass --force to allow that.")
        if not typer.confirm(f"Replace {change}?"):
            raise typer.Abort


def _prompt(question: str, default: str, *, secret: bool) -> str:
    shown = f"Enter keeps …{default[-4:] * (len(default) > 12)}" if secret else default
    text = f"{question} [{shown}]" if default else question
    terminal = sys.stdin.isatty()
    hidden = secret and terminal
    if hidden and not default:
        text += " (hidden)"
    answer: str = typer.prompt(text, default="", show_default=False, hide_input=hidden)
    if not terminal:
        typer.echo()
    return answer.removeprefix("\ufeff").strip() or default


def _read_draft(draft: Path) -> dict[str, str]:
    try:
        return {key: str(value) for key, value in json.loads(read(draft)).items()}
    except (ValueError, AttributeError):
        raise SettingsError(f"{draft}: it is not a draft of `sayso init`. Move it away.") from None
