"""`sayso doctor`, which prints its findings as text or as JSON."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import typer

from sayso.adapters.store.database import UnusableDatabase
from sayso.cli import data
from sayso.cli.output import printable, say_json
from sayso.cli.setup import check_plan
from sayso.config import Settings, SettingsError, load
from sayso.config.loader import DEFAULT_FILE
from sayso.config.tool_secrets import secrets_for
from sayso.datadir import CannotStart
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import Json
from sayso.wiring.connection_checks import masked

MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "problem": ("✗", "red")}


def run(config: Path | None, *, strict: bool, as_json: bool) -> int:
    """Run the checks, and return the exit status."""
    logging.basicConfig(handlers=[logging.NullHandler()])  # Problems are shown as findings.
    rows: list[Json] = []
    secrets = Secrets()

    def report(part: str, findings: list[Finding]) -> None:
        findings = masked(findings, secrets)
        rows.extend(
            {"part": part, "status": f.status, "text": f.text, "fix": f.fix} for f in findings
        )
        if findings and not as_json:
            typer.secho(part, bold=True)
            show(findings)

    async def examine(settings: Settings) -> None:
        async for part, findings in check_plan.examine(settings, path.absolute().parent, secrets):
            report(part, findings)

    path, failing = config or DEFAULT_FILE, 1
    try:
        settings = load(config)
    except SettingsError as error:
        report("settings", [Finding("problem", line) for line in str(error).splitlines()])
        failing = 2
    else:
        secrets = secrets_for(settings := _with_stored_entries(settings))
        absent = "There is no sayso.toml here, so variables alone count. `sayso init` writes one."
        report("settings", [Finding("ok", f"{path} is valid." if path.exists() else absent)])
        report("console", list(_stored_findings(settings)))
        asyncio.run(examine(settings))
    problems, warnings = (sum(row["status"] == s for row in rows) for s in ("problem", "warning"))
    passed = not (problems or (strict and warnings))
    if as_json:
        say_json({"ok": passed, "findings": rows})
    else:
        typer.echo(f"\n{_count(problems, 'problem').capitalize()}, {_count(warnings, 'warning')}.")
    return 0 if passed else failing


def _with_stored_entries(file: Settings) -> Settings:
    """The checks of the data folder and the database report whatever goes wrong here."""
    try:
        return data.with_stored_entries(file)
    except (UnusableDatabase, StoreUnavailable, CannotStart, OSError):
        return file


def _stored_findings(settings: Settings) -> Iterator[Finding]:
    stored = settings.from_console
    if names := [f"{kind}.{name}" for kind, names in stored.names.items() for name in names]:
        yield Finding("ok", f"Set in the console: {', '.join(names)}.")
    for (kind, name), problem in stored.problems.items():
        state = "is in force in part" if name in stored.names[kind] else "is left out"
        fix = "Change or remove it in the console."
        yield Finding("problem", f"{kind}.{name} {state}. {problem}", fix)


def show(findings: Iterable[Finding]) -> None:
    for finding in findings:
        mark, colour = MARKS[finding.status]
        typer.echo(f"  {typer.style(mark, fg=colour, bold=True)} {_line(finding.text)}")
        if finding.fix:
            typer.echo(f"    {_line(finding.fix)}")


def _line(text: str) -> str:
    return printable(" ".join(text.split()))


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"
