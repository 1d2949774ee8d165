"""The questions of `init`, and the settings that their answers make."""

import asyncio
import os
import re
from collections.abc import Callable, Mapping
from importlib.resources import files
from pathlib import Path

import typer

from sayso.cli.output import say
from sayso.cli.setup import check_plan, checks, doctor_command, settings_files, validators
from sayso.cli.setup.answers import Answers
from sayso.config import Settings, loader
from sayso.config.channels import TOKEN_VARIABLES
from sayso.config.endpoints import OLLAMA_PORT
from sayso.config.providers import PROVIDERS, REGIONS
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.secrets import Secrets

MODEL = "models.default"
OLLAMA = f"http://127.0.0.1:{OLLAMA_PORT}/v1"
LISTED = 12
SOURCES = {
    "openai": "OpenAI, with a key from https://platform.openai.com/api-keys",
    "anthropic": "Anthropic, with a key from https://console.anthropic.com/settings/keys",
    "dashscope": "Qwen, with a key from Alibaba Cloud's Model Studio",
    "server": "Ollama, vLLM, OpenRouter or any other OpenAI-compatible server",
    "embedded": "A small model on this machine. No key, and good only for a first look",
}


class Interview:
    def __init__(self, path: Path, answers: Answers, *, checking: bool) -> None:
        self.tables: settings_files.Tables = {}
        self._path, self._folder = path, path.absolute().parent
        self._answers, self._checking = answers, checking
        self._slots: dict[tuple[str, str], str] = {}  # A table and its key -> the variable.
        self._found = loader.variables_for(self._folder)

    def choose_model(self) -> None:
        heading("Which model should answer?" if self._answers.asking else "Model")
        if self._answers.asking:
            for number, (name, about) in enumerate(SOURCES.items(), 1):
                say(f"  {number}  {name:<10} {about}")
        while True:
            earlier = self._answers.known.get("provider")
            provider = self._answers.ask(
                "provider", "Provider", self._likely_provider(), tidy=validators.one_of(SOURCES)
            )
            if not self._answers.asking:
                say(f"  Provider: {provider}")
            if provider != earlier:
                self._answers.forget("name", "base_url")
            described = self._describe_model(provider)
            if described and self._settle(MODEL, lambda made: checks.model(made, "default")):
                return

    def _likely_provider(self) -> str:
        keyed = [name for name in PROVIDERS if f"{name.upper()}_API_KEY" in self._found]
        if "base_url" in self._answers.given or "OPENAI_BASE_URL" in self._found:
            return "server"
        return keyed[0] if keyed else "openai" if self._answers.asking else "embedded"

    def _describe_model(self, provider: str) -> bool:
        answers, found = self._answers, self._found
        table = self.tables[MODEL] = {"provider": "openai" if provider == "server" else provider}
        prefix = str(table["provider"]).upper()
        usual, variable = found.get(f"{prefix}_BASE_URL"), f"{prefix}_API_KEY"
        if provider == "embedded":
            if name := answers.given.pop("name", None):
                table["name"] = name
            return True
        if provider == "server" or usual or "base_url" in answers.given:
            url = answers.ask("base_url", "Address", usual or OLLAMA, tidy=validators.address)
            table["base_url"] = url
            if provider == "server" and url != (usual or "").rstrip("/"):
                variable = "MODEL_API_KEY"  # OpenAI's key is not for another server.
        elif provider == "dashscope":
            question = f"Region ({', '.join(REGIONS)})"
            table["region"] = answers.ask(
                "region", question, "beijing", tidy=validators.one_of(REGIONS)
            )
        if provider == "server":
            self._describe_served_model(url)
        else:
            default = found.get("SAYSO_MODEL", "")
            if not default or default.lower() in PROVIDERS:  # It may name just a provider.
                default = PROVIDERS[provider].model
            table["name"] = answers.ask("name", "Model", default, tidy=validators.model_name)
        return self._ask_secret(MODEL, "api_key", variable, optional=provider == "server")

    def _describe_served_model(self, url: str) -> None:
        answers, table = self._answers, self.tables[MODEL]
        names = asyncio.run(checks.offered(url)) if self._checking and answers.asking else []
        if names:
            say(f"  It has {', '.join(names[:LISTED])}{' and more' * (len(names) > LISTED)}.")
        default = self._found.get("SAYSO_MODEL") or (names[0] if len(names) == 1 else "")
        table["name"] = answers.ask("name", "Model", default, tidy=validators.model_name)
        question = 'Its context window in tokens, or "auto" to find it out'
        if (window := answers.ask("window", question, "auto", tidy=validators.window)) != "auto":
            table["context_tokens"] = int(window)

    def choose_channels(self, taken: set[str]) -> None:
        if self._answers.asking:
            heading("Where should it chat? The browser and the terminal need nothing more.")
        if not (free := [platform for platform in TOKEN_VARIABLES if platform not in taken]):
            raise Invalid(f"{self._path} has them all. For a second bot, add a [channels.NAME].")
        present = [one for one in free if self._found.keys() & TOKEN_VARIABLES[one].values()]
        chosen = self._answers.ask(
            "channels",
            f"Any of {', '.join(free)}" if self._answers.asking else "--channels",
            ", ".join(present) or "none",
            tidy=validators.some_of(free),
        )
        for platform in re.findall(r"\w+", chosen.removeprefix("none")):
            self._add_channel(platform)
        for platform in present:
            if f"channels.{platform}" not in self.tables:
                names = " and ".join(TOKEN_VARIABLES[platform].values())
                text = f"A token for {platform} is set, which starts it all the same."
                doctor_command.show([Finding("warning", text, f"To leave it out, unset {names}.")])

    def _add_channel(self, platform: str) -> None:
        heading(platform.capitalize())
        part, variables = f"channels.{platform}", TOKEN_VARIABLES[platform]
        if not all(self._answers.known.get(v) or v in self._found for v in variables.values()):
            # Read by path: importing the platform's package would wait for its SDK.
            for name in ("manifest.yaml", "setup.txt"):
                if (guide := files("sayso.channels") / platform / name).is_file():
                    say(guide.read_text("utf-8"))
        self.tables[part] = {"type": platform}
        if f"{platform}.api_base" in self._answers.given:
            url = self._answers.ask(f"{platform}.api_base", "Its API", tidy=validators.address)
            self.tables[part]["api_base"] = url
        if not (
            all(self._ask_secret(part, key, variable) for key, variable in variables.items())
            and self._settle(part, lambda settings: checks.channel(settings, platform, alone=False))
        ):
            del self.tables[part]
            say(f"  {platform.capitalize()} is left out.")

    def _ask_secret(self, part: str, key: str, variable: str, *, optional: bool = False) -> bool:
        """Says whether one was given."""
        way_out = "go back" if part == MODEL else "skip"
        hint = "if it needs one" if optional else f'or "none" to {way_out}'
        value = self._answers.ask(
            variable,
            f"Paste {variable}, {hint}" if self._answers.asking else variable,
            self._found.get(variable, ""),
            tidy=validators.secret(variable, needed=not (optional or self._answers.asking)),
            secret=True,
        )
        self._slots[part, key] = variable
        self.tables[part].pop(key, None)
        if value:
            self.tables[part][key] = f"${{{variable}}}"
        return bool(value or optional)

    def _settle(self, part: str, check: Callable[[Settings], checks.Findings]) -> bool:
        """Try it until it works or is taken as it is. False if it is given up."""
        while self._checking:
            say("  Trying it…")
            tables = {part: self.tables[part]}
            settings = self._parse(settings_files.settings_text(tables), self._secrets(tables))
            findings = asyncio.run(check_plan.gathered(check(settings)))
            doctor_command.show(doctor_command.masked(findings, Secrets(settings.secrets)))
            if not any(finding.status == "problem" for finding in findings):
                break
            if not self._answers.asking:
                raise Invalid("Nothing was written. To write it all the same, pass --no-check.")
            if refused := [finding.key for finding in findings if finding.key]:
                for key in refused:
                    self._answers.note(self._slots[part, key], "")
                if not all(self._ask_secret(part, key, self._slots[part, key]) for key in refused):
                    return False
                continue
            way = self._answers.choose(
                ("retry", "change" if part == MODEL else "skip", "keep"), "retry"
            )
            if way != "retry":
                return way == "keep"
        return True

    def _secrets(self, tables: settings_files.Tables) -> dict[str, str]:
        return {
            variable: self._answers.known[variable]
            for (part, key), variable in self._slots.items()
            if key in tables.get(part, ())
        }

    def _parse(self, text: str, variables: Mapping[str, str]) -> Settings:
        return loader.parse(text, variables, self._folder, str(self._path))

    def write(self, *, force: bool, adding: bool) -> None:
        path, dotenv = self._path, self._path.with_name(".env")
        if not self.tables:
            raise typer.Abort
        text = settings_files.settings_text(self.tables)
        if adding:
            text = f"{loader.read(path)}\n{settings_files.tables_text(self.tables)}"
        secrets, stored = self._secrets(self.tables), loader.dotenv(dotenv)
        self._parse(text, {**self._found, **secrets})
        fresh = {name: value for name, value in secrets.items() if stored.get(name) != value}
        if (changed := sorted(fresh.keys() & stored.keys())) and not force:
            self._answers.allow(f"{' and '.join(changed)} in {dotenv}")
        heading("Written")
        if secrets:
            settings_files.put(dotenv, settings_files.dotenv_text(dotenv, fresh), mode=0o600)
            say(f"  {dotenv}: the secrets, readable only by you. Keep it out of version control.")
        if path.exists() and not adding:
            say(
                f"  {settings_files.set_aside(path)}: the earlier settings. None of them apply now."
            )
        settings_files.put_schema(path.with_name(settings_files.SCHEMA_FILE))
        settings_files.put(path, text, mode=path.stat().st_mode if path.exists() else 0o644)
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
