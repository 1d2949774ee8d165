"""Gives a model everyday tasks through a temporary gateway, and judges each by its effect."""

import argparse
import asyncio
import shutil
import sys
from pathlib import Path

import sayso
from bench.tasks import gateway, report, runner
from bench.tasks.approver import Json
from bench.tasks.catalog import TASKS
from bench.tasks.judging import Task


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number of 1 or more")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.tasks", description=__doc__)
    add = parser.add_argument
    add("tasks", nargs="*", metavar="TASK", help="the tasks to run (default: all)")
    add("--config", type=Path, help="a settings file with the model (default: ./sayso.toml)")
    add("--base-url", help="an OpenAI-compatible server, in place of a settings file")
    add("--name", help="the model's name on that server")
    add("--half", choices=["tune", "held-out"], help="run only this half")
    add("--rounds", type=positive, default=8, help="the most rounds for a task (default: 8)")
    add("--seconds", type=positive, default=300, help="the most time for a task (default: 300)")
    add("--transcripts", type=Path, metavar="FOLDER", help="write each task's transcript here")
    add("--list", action="store_true", help="list the tasks, and run nothing")
    return parser


def choose_tasks(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Task]:
    if unknown := set(options.tasks) - {task.name for task in TASKS}:
        parser.error(f"there is no task {min(unknown)!r}. --list shows the tasks")
    named = [task for task in TASKS if not options.tasks or task.name in options.tasks]
    tasks = [task for task in named if options.half in (None, task.half)]
    if not tasks:
        parser.error(f"none of these tasks is in the {options.half} half")
    return tasks


def choose_models(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Json:
    """Return the model tables. If there are none, the gateway takes a key from the environment."""
    if options.base_url or options.name:
        if options.config or not (options.base_url and options.name):
            parser.error("give either --config, or both --base-url and --name")
        return {"default": {"base_url": options.base_url, "name": options.name}}
    file = options.config or Path("sayso.toml")
    return gateway.read_models(file) if options.config or file.exists() else {}


async def run(tasks: list[Task], models: Json, options: argparse.Namespace) -> None:
    results = []
    async with gateway.start(models, options.rounds) as running:
        listed = await running.call("GET", "/api/v1/models")
        print("Model:", next(model["model"] for model in listed if model["default"]))
        print(report.HEADING, flush=True)
        try:
            for task in tasks:
                results.append(result := await runner.attempt(running, task, options.seconds))
                print(report.task_row(result), flush=True)
                if options.transcripts:
                    file = options.transcripts / f"{task.name}.txt"
                    file.write_text(report.transcript(result), encoding="utf-8")
        finally:
            print("", *report.total_rows(results), sep="\n", flush=True)


def main() -> None:
    parser = build_parser()
    options = parser.parse_args()
    tasks = choose_tasks(parser, options)
    if options.list:
        for task in tasks:
            print(f"{task.name:<14} {task.half:<8} {task.kind:<6} {task.message}")
        return
    if options.rounds > 1000:
        parser.error("an agent can have at most 1000 rounds")
    if any(task.kind == "copy" for task in tasks) and not shutil.which("git"):
        parser.error("the tasks on a copy need git. Install it, or name other tasks")
    try:
        models = choose_models(parser, options)
        if options.transcripts:
            options.transcripts.mkdir(parents=True, exist_ok=True)
        asyncio.run(run(tasks, models, options))
    except (sayso.SettingsError, sayso.CannotStart, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
