"""The questions of `sayso init`, and the settings that are made from the answers."""

import asyncio
import os
import re
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import typer

from sayso.adapters.coding_agents.presets import PRESETS
from sayso.cli.output import say
from sayso.cli.setup import (
    checks,
    coding_agents,
    doctor_command,
    projects,
    settings_files,
    validators,
)
from sayso.cli.setup.answers import Answers
from sayso.config import Settings, loader, registry
from sayso.config.endpoints import OLLAMA_PORT
from sayso.config.fields import SECRET_NAME
from sayso.config.models import ModelSettings
from sayso.config.registry import ChannelSpec, LocalProvider
from sayso.config.workspaces import Workspace
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.secrets import Secrets
from sayso.wiring import connection_checks

MODEL = "models.default"
OLLAMA = f"http://127.0.0.1:{OLLAMA_PORT}/v1"
SERVER = "server"  # The menu's name for the default provider with an address of one's own.
MAX_LISTED_MODELS = 12
LISTING_SECONDS = 3


def model_sources() -> dict[str, str]:
    """The menu of providers, with a line about each."""
    hosted = {name: provider.menu_line for name, provider in registry.hosted_providers().items()}
    local = {name: p.menu_line for name, p in registry.providers().items() if name not in hosted}
    server = {SERVER: "Ollama, vLLM, OpenRouter or any other OpenAI-compatible server"}
    return hosted | server | local


def _listed_models(url: str) -> list[str]:
    """The models of an OpenAI-compatible server, if it lists them without a key."""
    try:
        entry = ModelSettings(base_url=url)
        return asyncio.run(connection_checks.list_models(entry, LISTING_SECONDS))
    except (Invalid, ValueError):
        return []


class Interview:
    def __init__(self, path: Path, answers: Answers, *, checking: bool) -> None:
        self.tables: settings_files.Tables = {}
        self._path, self._folder = path, path.absolute().parent
        self._answers, self._checking = answers, checking
        self._variable_names: dict[
            tuple[str, str], str
        ] = {}  # The variable for each (table, key) pair.
        self._confirmed: set[str] = set()  # The variables of .env that may be replaced.
        self._environment = loader.variables_for(self._folder)

    def choose_model(self) -> None:
        heading("Which model should answer?" if self._answers.asking else "Model")
        sources = model_sources()
        if self._answers.asking:
            for number, (name, about) in enumerate(sources.items(), 1):
                say(f"  {number}  {name:<10} {about}")
        while True:
            earlier = self._answers.known.get("provider")
            provider = self._answers.ask(
                "provider", "Provider", self._likely_provider(), validate=validators.one_of(sources)
            )
            if not self._answers.asking:
                say(f"  Provider: {provider}")
            if provider != earlier:
                self._answers.forget("name", "base_url")
            described = self._describe_model(provider)
            if described and self._verify(MODEL, partial(connection_checks.model, name="default")):
                return

    def _likely_provider(self) -> str:
        default = registry.default_provider()
        if "base_url" in self._answers.given or default.url_variable in self._environment:
            return SERVER
        for provider in registry.hosted_providers().values():
            if provider.key_variable in self._environment:
                return provider.name
        return default.name if self._answers.asking else registry.local_provider().name

    def _describe_model(self, source: str) -> bool:
        """Ask for the model's settings. Returns False if the person goes back to the menu."""
        answers, is_server = self._answers, source == SERVER
        provider = registry.default_provider() if is_server else registry.providers()[source]
        table = self.tables[MODEL] = {"provider": provider.name}
        if isinstance(provider, LocalProvider):
            if name := answers.given.pop("name", None):
                table["name"] = name
            return True
        known_url, variable = self._environment.get(provider.url_variable), provider.key_variable
        if is_server or known_url or "base_url" in answers.given:
            url = answers.ask(
                "base_url", "Address", known_url or OLLAMA, validate=validators.address
            )
            table["base_url"] = url
            if is_server and url != (known_url or "").rstrip("/"):
                variable = "MODEL_API_KEY"  # The provider's own key must not go to another server.
        elif regions := provider.regions:
            question = f"Region ({', '.join(regions)})"
            table["region"] = answers.ask(
                "region", question, regions[0], validate=validators.one_of(regions)
            )
        if is_server:
            self._describe_served_model(url)
        else:
            default = self._environment.get("SAYSO_MODEL", "")
            if not default or default.lower() in registry.hosted_providers():
                default = provider.default_model  # SAYSO_MODEL is not set, or names a provider.
            table["name"] = answers.ask("name", "Model", default, validate=validators.model_name)
        return self._ask_variable(MODEL, "api_key", variable, optional=is_server)

    def _describe_served_model(self, url: str) -> None:
        answers, table = self._answers, self.tables[MODEL]
        names = _listed_models(url) if self._checking and answers.asking else []
        if names:
            more = " and more" if len(names) > MAX_LISTED_MODELS else ""
            say(f"  It has {', '.join(names[:MAX_LISTED_MODELS])}{more}.")
        default = self._environment.get("SAYSO_MODEL") or (names[0] if len(names) == 1 else "")
        table["name"] = answers.ask("name", "Model", default, validate=validators.model_name)
        question = 'Its context window in tokens, or "auto" to find it out'
        if (
            window := answers.ask("window", question, "auto", validate=validators.window)
        ) != "auto":
            table["context_tokens"] = int(window)

    def choose_channels(self, taken: set[str]) -> None:
        if self._answers.asking:
            heading("Where should it chat? The browser and the terminal need nothing more.")
        specs = registry.built_in_channels()
        if not (free := [platform for platform in specs if platform not in taken]):
            say(f"  {self._path} has them all. For a second bot, add a [channels.NAME].")
            return
        present = [
            name for name in free if self._environment.keys() & specs[name].variables.values()
        ]
        chosen = self._answers.ask(
            "channels",
            f"Any of {', '.join(free)}" if self._answers.asking else "--channels",
            ", ".join(present) or "none",
            validate=validators.some_of(free),
        )
        for platform in re.findall(r"\w+", chosen.removeprefix("none")):
            self._add_channel(specs[platform])
        for platform in present:
            if f"channels.{platform}" not in self.tables:
                names = " and ".join(specs[platform].variables.values())
                text = f"A token for {platform} is set, which starts it all the same."
                doctor_command.show([Finding("warning", text, f"To leave it out, unset {names}.")])

    def _add_channel(self, spec: ChannelSpec) -> None:
        platform, variables = spec.name, spec.variables
        heading(platform.capitalize())
        part = f"channels.{platform}"
        if not all(
            self._answers.known.get(v) or v in self._environment for v in variables.values()
        ):
            for guide in spec.setup_guides:
                say(guide.read_text("utf-8"))
        self.tables[part] = {"type": platform}
        if f"{platform}.api_base" in self._answers.given:
            url = self._answers.ask(f"{platform}.api_base", "Its API", validate=validators.address)
            self.tables[part]["api_base"] = url
        if not (
            all(self._ask_variable(part, key, variable) for key, variable in variables.items())
            and self._verify(
                part, lambda settings: connection_checks.channel(settings, platform, alone=False)
            )
        ):
            del self.tables[part]
            say(f"  {platform.capitalize()} is left out.")

    def choose_workspace(self, existing: Mapping[str, Workspace]) -> None:
        """Offer a copy workspace for the first agent. `existing` are those that the file has."""
        answers = self._answers
        if answers.asking:
            heading("Should it work on a project?")
            say("  Each conversation gets a private copy, and you approve the diff.")
        earlier = answers.known.get("workspace")
        question = 'The project\'s folder, or "none"' if answers.asking else "--workspace"
        path = answers.ask(
            "workspace", question, "none", validate=validators.project_folder, optional=True
        )
        if path == "none":
            return
        if path != earlier:
            answers.forget("setup")
        name = projects.workspace_name(folder := Path(path), existing)
        table = self.tables[f"workspaces.{name}"] = {"path": path, "mode": "copy"}
        question = 'A command that prepares each copy, or "none"' if answers.asking else "--setup"
        suggestion = projects.suggested_setup(folder) or "none"
        setup = answers.ask("setup", question, suggestion, validate=validators.setup_command)
        if not answers.asking:
            heading("Workspace")
            say(f"  Folder: {path}\n  Setup command: {setup}")
        findings = list(checks.git_for_copy(name))
        if setup != "none":
            table["setup"] = setup
            if (program := projects.program_of(setup)) and not shutil.which(program):
                text = f"{program} is not installed, so the setup command will fail."
                findings.append(Finding("warning", text, "Install it, and list it in toolchains."))
            elif program and (toolchain := projects.toolchain_for(program)):
                table["toolchains"] = [str(toolchain)]
                say(f"  Commands may read {toolchain}, which holds {program}.")
        if any(workspace.first_agent for workspace in existing.values()):
            say(f"  To use it, add {name} to an agent's workspaces in the console.")
        else:
            table["first_agent"] = True
        doctor_command.show(findings)

    def choose_coding_agent(self, earlier: Settings | None) -> None:
        """Offer the installed coding agents. `earlier` are the settings that are being added to."""
        answers, found = self._answers, coding_agents.installed()
        wanted = answers.given.get("coding_agent", "").strip().lower()
        if wanted in PRESETS.keys() - found.keys():
            title, command = PRESETS[wanted].title, PRESETS[wanted].install_command
            raise Invalid(f"{title} is not installed. Nothing was written. Run: {command}")
        free = [name for name in found if not (earlier and name in earlier.coding_agents)]
        heading("Coding agents")
        if not found:
            say(
                "  None is installed. To run one from chat, install it, and run `sayso init` again."
            )
            say("\n".join(f"  {line}" for line in coding_agents.how_to_install()))
        for name, path in found.items():
            say(f"  {PRESETS[name].title} is installed, as {path}.")
        if not (free or wanted):
            return
        question = f'Add one ({", ".join(free)}), or "none"' if answers.asking else "--coding-agent"
        choices = validators.one_of([*free, "none"])
        name = answers.ask("coding_agent", question, "none", validate=choices, optional=True)
        if name == "none":
            if free and not answers.asking:
                say(f"  To add it, pass --coding-agent {free[0]}.")
        elif model := self._model_for(name, earlier):
            self._add_coding_agent(name, model, earlier)
        else:
            say(f"  {PRESETS[name].title} is left out.")

    def _model_for(self, agent: str, earlier: Settings | None) -> str | None:
        """Return a model that speaks the coding agent's API, and add one if there is none."""
        provider = registry.hosted_providers()[PRESETS[agent].provider]
        models = earlier.models.items() if earlier else ()
        providers = {name: model.provider for name, model in models}
        if MODEL in self.tables:
            providers["default"] = str(self.tables[MODEL]["provider"])
        if fitting := [name for name in providers if providers[name] == provider.name]:
            return fitting[0]
        say(f"  It needs a model from {provider.name}.")
        part = f"models.{(name := f'{agent}-model' if agent in providers else agent)}"
        self.tables[part] = {"provider": provider.name, "name": provider.default_model}
        if url := self._environment.get(provider.url_variable):
            self.tables[part]["base_url"] = url
        has_key = self._ask_variable(part, "api_key", provider.key_variable)
        if has_key and self._verify(part, partial(connection_checks.model, name="default")):
            return name
        del self.tables[part]
        return None

    def _add_coding_agent(self, name: str, model: str, earlier: Settings | None) -> None:
        table = self.tables[f"coding_agents.{name}"] = {"model": model}
        new = (part.partition(".")[2] for part in self.tables if part.startswith("workspaces."))
        old = earlier.workspaces.items() if earlier else ()
        if copies := [*new, *(key for key, workspace in old if workspace.mode == "copy")]:
            table["workspace"] = copies[0]
        for part in (part for part in self.tables if part.startswith("channels.")):
            self.tables[part]["agents"] = [name]
        if earlier and earlier.channels:
            say(f'  To offer it through a bot that you have, add "{name}" to its agents.')
        say(f"  In a chat, `/agent {name}` switches to it.")

    def _ask_variable(self, part: str, key: str, variable: str, *, optional: bool = False) -> bool:
        """Ask for the variable that supplies a key.

        Returns False if a required one is not given.
        """
        alternative = "go back" if part == MODEL else "skip"
        hint = "if it needs one" if optional else f'or "none" to {alternative}'
        value = self._answers.ask(
            variable,
            f"Paste {variable}, {hint}" if self._answers.asking else variable,
            self._environment.get(variable, ""),
            validate=validators.secret(variable, needed=not (optional or self._answers.asking)),
            secret=bool(SECRET_NAME.search(variable)),
        )
        self._variable_names[part, key] = variable
        self.tables[part].pop(key, None)
        if value:
            self.tables[part][key] = f"${{{variable}}}"
        return bool(value or optional)

    def _verify(self, part: str, check: Callable[[Settings], connection_checks.Findings]) -> bool:
        """Check a table until it works or is kept anyway.

        Returns False if the person gives it up.
        """
        while self._checking:
            say("  Trying it…")
            tables = {part: self.tables[part]}
            # Settings need a default model, so any model is tried under that name.
            named = {MODEL: self.tables[part]} if part.startswith("models.") else tables
            settings = self._parse(settings_files.settings_text(named), self._secrets(tables))
            findings = asyncio.run(connection_checks.collect(check(settings)))
            doctor_command.show(connection_checks.masked(findings, Secrets(settings.secrets)))
            if not any(finding.status == "problem" for finding in findings):
                break
            if not self._answers.asking:
                raise Invalid("Nothing was written. To write it all the same, pass --no-check.")
            if refused := [finding.key for finding in findings if finding.key]:
                for key in refused:
                    self._answers.save(self._variable_names[part, key], "")
                if not all(
                    self._ask_variable(part, key, self._variable_names[part, key])
                    for key in refused
                ):
                    return False
                continue
            choice = self._answers.choose(
                ("retry", "change" if part == MODEL else "skip", "keep"), "retry"
            )
            if choice != "retry":
                return choice == "keep"
        return True

    def _secrets(self, tables: settings_files.Tables) -> dict[str, str]:
        return {
            variable: self._answers.known[variable]
            for (part, key), variable in self._variable_names.items()
            if key in tables.get(part, ())
        }

    def _parse(self, text: str, variables: Mapping[str, str]) -> Settings:
        return loader.parse(text, variables, self._folder, str(self._path))

    def confirm_replacing_secrets(self) -> None:
        stored = loader.dotenv(dotenv := self._path.with_name(".env"))
        secrets = self._secrets(self.tables).items()
        differing = {name for name, value in secrets if stored.get(name, value) != value}
        if changed := sorted(differing - self._confirmed):
            self._confirmed |= differing
            self._answers.confirm_replacing(f"{' and '.join(changed)} in {dotenv}")

    def write(self, *, adding: bool) -> None:
        path, dotenv = self._path, self._path.with_name(".env")
        if not self.tables:
            raise typer.Abort
        text = settings_files.settings_text(self.tables)
        if adding:
            text = f"{loader.read(path)}\n{settings_files.tables_text(self.tables)}"
        secrets, stored = self._secrets(self.tables), loader.dotenv(dotenv)
        self._parse(text, {**self._environment, **secrets})
        fresh = {name: value for name, value in secrets.items() if stored.get(name) != value}
        heading("Written")
        if secrets:
            settings_files.write_file(dotenv, settings_files.dotenv_text(dotenv, fresh), mode=0o600)
            say(f"  {dotenv}: the secrets, readable only by you. Keep it out of version control.")
        if path.exists() and not adding:
            say(
                f"  {settings_files.keep_copy(path)}: the earlier settings. None of them apply now."
            )
        settings_files.write_schema(path.with_name(settings_files.SCHEMA_FILE))
        settings_files.write_file(path, text, mode=path.stat().st_mode if path.exists() else 0o644)
        say(f"  {path}: the settings.")
        say(f"  {path.with_name(settings_files.SCHEMA_FILE)}: lets an editor check the settings.")
        if self._answers.asking:
            self._answers.draft.unlink()
        for name, value in secrets.items():
            if os.environ.get(name, "").strip() not in ("", value):
                text = f"{name} has another value in this shell, which wins over .env."
                doctor_command.show([Finding("warning", text, f"Run: unset {name}")])


def heading(text: str) -> None:
    typer.secho(f"\n{text}", bold=True)
