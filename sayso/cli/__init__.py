"""The `sayso` command. Each subcommand imports its dependencies when it runs, to start quickly."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from sayso.cli import audit, guard, mcp, setup, team
from sayso.cli.command import Config, call_gateway, loaded_settings
from sayso.cli.output import say

app = typer.Typer(
    help="An agent with real tools in your chats, acting only on someone's say-so.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    # Typer's tracebacks can show local variables, which may hold secrets.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(guard.app, name="guard")
app.add_typer(team.grants, name="grants")
app.add_typer(team.people, name="people")
app.add_typer(team.token, name="token")
app.add_typer(audit.app, name="audit")
app.add_typer(mcp.app, name="mcp")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"sayso {version('sayso')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(setup.init)
app.command()(setup.doctor)


@app.command()
def serve(config: Config = None) -> None:
    """Start the chat page, the HTTP API and every channel."""
    gc.disable()  # Start-up creates many objects and almost no garbage. `server` enables it again.
    from sayso.cli import server

    with loaded_settings(config) as settings:
        server.serve(settings)


@app.command()
def reload(config: Config = None) -> None:
    """Make the running gateway read its settings again. Running work goes on."""
    from sayso.runtime.ports.settings import Reloaded

    outcome = call_gateway(config, "POST", "settings", "reload")
    for line in Reloaded(outcome["changed"], outcome["needsRestart"]).lines():
        say(line)


@app.command()
def chat(
    session: Annotated[
        str | None,
        typer.Option(help="A session's id, or `new`. Default: the terminal's last one."),
    ] = None,
    config: Config = None,
) -> None:
    """Chat and decide requests in this terminal. Starts a gateway if none is running."""
    from sayso.cli import terminal

    with loaded_settings(config) as settings:
        terminal.chat(settings, session)


@app.command()
def login(config: Config = None) -> None:
    """Print a single-use link that signs a browser in."""
    from sayso.cli.data import shared_transaction
    from sayso.runtime.admin import tokens
    from sayso.runtime.core.values import OPERATOR
    from sayso.web.listener import sign_in_link

    with loaded_settings(config) as settings, shared_transaction(settings, write=True) as tx:
        token = tokens.issue(tx, OPERATOR, "link")
    say(sign_in_link(settings.server.public_url or settings.server.url(), token))


@app.command()
def backup(
    target: Annotated[Path, typer.Argument(help="The file to write.")], config: Config = None
) -> None:
    """Save the database and the chats' files, also while serving."""
    from sayso.cli import backups, data

    with loaded_settings(config) as settings:
        data.check_outside_workspaces(settings, target)
        backups.backup(settings, target)


@app.command()
def restore(
    source: Annotated[Path, typer.Argument(help="A file that `sayso backup` wrote.")],
    replace_files: Annotated[
        bool,
        typer.Option(
            "--replace-files",
            help="Put the present workspaces aside too. Default: add only the missing files.",
        ),
    ] = False,
    config: Config = None,
) -> None:
    """Restore a backup, and keep the present database aside."""
    from sayso.cli import backups

    with loaded_settings(config) as settings:
        backups.restore(settings, source, replace_files=replace_files)


@app.command()
def reset_key(config: Config = None) -> None:
    """Discard the stored secrets whose key is lost."""
    from sayso.cli import backups

    with loaded_settings(config) as settings:
        backups.reset_key(settings)


@app.command()
def move(config: Config = None) -> None:
    """Move from SQLite to PostgreSQL, and verify the copy."""
    from sayso.cli import database_move

    with loaded_settings(config) as settings:
        database_move.move(settings)


@app.command()
def export(
    target: Annotated[Path | None, typer.Argument(help="Default: standard output.")] = None,
    session: Annotated[
        list[str] | None, typer.Option(help="Only this session; repeatable.")
    ] = None,
    config: Config = None,
) -> None:
    """Write sessions as JSONL, also while the gateway is serving."""
    from sayso.cli import data
    from sayso.runtime.history import archive

    with loaded_settings(config) as settings, data.shared_transaction(settings, write=False) as tx:
        if target:
            data.check_outside_workspaces(settings, target)
        data.write_out(archive.export(tx, session), target)


@app.command("import")
def import_(
    source: Annotated[Path, typer.Argument(help="A file that `sayso export` wrote.")],
    config: Config = None,
) -> None:
    """Import exported sessions: the whole file, or nothing."""
    from sayso.cli import data

    with loaded_settings(config) as settings:
        data.import_(settings, source)


@app.command()
def erase(
    person: Annotated[str, typer.Argument(help="As /whoami shows it, such as telegram:4711.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    config: Config = None,
) -> None:
    """Delete one person's sessions, turns, votes and files."""
    if not yes:
        typer.confirm(f"Erase all data of {person}? This cannot be undone", abort=True)
    erased = call_gateway(config, "DELETE", "people", person)
    counts = ", ".join(f"{number} {what}" for what, number in erased.items())
    say(f"Erased: {counts}." if counts else f"Nothing of {person} was stored.")


app.command()(team.pair)
app.command()(setup.schema)


def main() -> None:
    try:
        app()  # Typer already exits quietly on a broken pipe, as with `sayso export | head`.
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
