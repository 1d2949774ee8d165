"""`sayso audit`. It reads the database directly, so it neither needs nor trusts a gateway."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sayso.cli.command import AsJson, Config, transaction
from sayso.cli.output import say, tabulate

app = typer.Typer(help="Read, verify and export the audit log.", no_args_is_help=True)


@app.command()
def show(
    last: Annotated[int, typer.Option(min=1, max=100_000, help="How many entries.")] = 20,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Print the latest entries."""
    from sayso.runtime.audit import reports

    with transaction(config, write=False) as tx:
        latest = reversed(tx.audit.find(order="-seq", limit=last))
        view = reports.view if as_json else reports.brief
        tabulate([view(entry) for entry in latest], "The log is empty.", as_json)


@app.command()
def verify(
    head: Annotated[
        str | None, typer.Option(help="A head printed earlier. The log must still hold it.")
    ] = None,
    config: Config = None,
) -> None:
    """Check the chain, and print its head. Exits with 1 at the first fault."""
    from sayso.runtime.audit import reports

    with transaction(config, write=False) as tx:
        new_head = reports.verify(reports.entries(tx), head)
        say(f"The log is whole. Its head is {new_head}" if new_head else "The log is empty.")


@app.command()
def export(
    target: Annotated[Path | None, typer.Argument(help="Default: standard output.")] = None,
    kind: Annotated[
        Literal["jsonl", "csv"] | None,
        typer.Option("--format", case_sensitive=False, help="Default: csv for NAME.csv, or jsonl."),
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's entries.")] = None,
    config: Config = None,
) -> None:
    """Write the log as JSONL or CSV."""
    from sayso.cli.data import write_out
    from sayso.runtime.audit import reports

    as_csv = kind == "csv" if kind else bool(target and target.suffix.lower() == ".csv")
    with transaction(config, write=False) as tx:
        log = reports.entries(tx, tenant=tenant) if tenant else reports.entries(tx)
        write_out(reports.csv_lines(log) if as_csv else reports.json_lines(log), target)
