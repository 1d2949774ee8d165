"""Checks, tests and applies the entries that the operator sets in the console."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from sayso.config import Settings, registry
from sayso.runtime.admin import stored_settings
from sayso.runtime.admin.stored_settings import Stored, require_operator
from sayso.runtime.core import versions
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.errors import Conflict, Invalid, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import SettingKind, StoredSetting
from sayso.runtime.core.values import Person
from sayso.runtime.engine import Engine
from sayso.runtime.ports.managed_settings import (
    ChannelOption,
    Draft,
    Judgement,
    ShownEntry,
    TypedCall,
)
from sayso.wiring import connection_checks, guard_report, mcp
from sayso.wiring.guard import why_unmatchable
from sayso.wiring.guard_trial import Trial
from sayso.wiring.live import LiveSettings
from sayso.wiring.stored_entries import row_for

MAX_ENTRIES = 200  # Of each kind.
TEST_SECONDS = 25  # A page waits 30 seconds for its answer.

Entries = Sequence[StoredSetting]


class ConsoleSettings:
    """Implements `ManagedSettings`."""

    def __init__(self, live: LiveSettings, engine: Engine) -> None:
        self._live, self._engine = live, engine

    # Showing

    @property
    def lacks_model(self) -> bool:
        return self._live.current.lacks_model and len(self._live.current.models) == 1

    def channel_types(self) -> Mapping[str, list[ChannelOption]]:
        return {
            name: [
                ChannelOption(
                    key,
                    use,
                    spec.options.model_fields[key].description or "",
                    key in spec.variables,
                )
                for key, use in spec.console_options.items()
            ]
            for name, spec in registry.built_in_channels().items()
        }

    def setup_guide(self, channel_type: str) -> str:
        files = registry.built_in_channels()[channel_type].setup_guides
        return "\n".join(file.read_text("utf-8") for file in files)

    async def entries(self, by: Person, kind: SettingKind) -> list[ShownEntry]:
        require_operator(by)
        await self._live.catch_up()  # The request that made a change may have gone to another node.
        file, mask = self._live.file, self._engine.config.secrets.mask_json
        if kind == "guard":
            rules = (r.model_dump(mode="json", exclude_defaults=True) for r in file.guard)
            shown = [ShownEntry(str(n), "file", mask(r), number=n) for n, r in enumerate(rules, 1)]
        else:
            names = () if kind == "models" and file.lacks_model else getattr(file, kind)
            shown = [ShownEntry(name, "file") for name in names]
        return shown + [self._show(row) for row in self._live.stored.entries if row.kind == kind]

    def _show(self, row: StoredSetting) -> ShownEntry:
        settings, number = self._live.current, None
        names, problem = settings.from_console.names[row.kind], self._problem(settings, row)
        is_in_force, text = row.name in names, problem and str(problem)
        if row.kind == "guard" and is_in_force:
            number = settings.rules_in_file + names.index(row.name) + 1
            for found in self._engine.config.tools.conditions(None):
                if (found.kind, found.name) == ("rule", f"guard[{number}]"):
                    text = text or found.problem
        # Only the node that holds a channel knows its code.
        is_held = row.kind == "channels" and is_in_force and row.name in self._engine.node.senders
        runner = self._live.channels.runners.get(row.name) if is_held else None
        return ShownEntry(
            name=row.name,
            source="console",
            values=row.fields,
            secrets=tuple(row.secrets),
            version=versions.of(row.content),
            in_force=is_in_force,
            problem=self._engine.config.secrets.mask(text) if text else None,
            number=number,
            claim_code=runner.inbound.access_gate.claim_code if runner else None,
        )

    def _problem(self, settings: Settings, row: StoredSetting) -> Invalid | None:
        problem = settings.from_console.problems.get((row.kind, row.name))
        if problem or row.kind != "guard":
            return problem
        index = settings.rules_in_file + settings.from_console.names["guard"].index(row.name)
        tools = mcp.without_servers_tools(self._live.current, self._engine.config.tools)
        why = why_unmatchable(settings, settings.guard[index], tools)
        key = why.partition(":")[0].partition(".")[0]
        return Invalid(why + ".", field=key) if why else None

    # Changing

    async def add(self, by: Person, draft: Draft) -> None:
        def edit(stored: Stored) -> Entries:
            if stored.find(draft.kind, draft.name):
                raise Conflict("An entry with this name exists already.", field="entry")
            if sum(row.kind == draft.kind for row in stored.entries) >= MAX_ENTRIES:
                raise Conflict(Text("The console holds {count} of a kind.", count=MAX_ENTRIES))
            entries, _ = self._checked(stored, draft)
            prefix, tools = f"{draft.name}__", self._engine.config.tools
            if draft.kind == "mcp" and any(name.startswith(prefix) for name in tools):
                raise Conflict("Other tools have names that start with this one.", field="entry")
            return entries

        await self._change(by, draft.kind, draft.name, edit)

    async def replace(self, by: Person, draft: Draft, version: str | None) -> None:
        def edit(stored: Stored) -> Entries:
            versions.check(version, self._existing(stored, draft.kind, draft.name).content)
            return self._checked(stored, draft)[0]

        await self._change(by, draft.kind, draft.name, edit)

    async def remove(self, by: Person, kind: SettingKind, name: str, version: str | None) -> None:
        def edit(stored: Stored) -> Entries:
            versions.check(version, (row := self._existing(stored, kind, name)).content)
            entries = [other for other in stored.entries if other is not row]
            settings = self._live.combine(entries)
            self._check_others(stored, entries, settings)
            for agent in agents:
                if kind == "models" and agent.model == name and name not in settings.models:
                    why = Text("The agent {name} uses it. Give it another model.", name=agent.name)
                    raise Conflict(why)
            return entries

        agents = await self._engine.read(lambda tx: tx.agents.find())
        await self._change(by, kind, name, edit)

    async def _change(
        self, by: Person, kind: SettingKind, name: str, edit: Callable[[Stored], Entries]
    ) -> None:
        require_operator(by)
        await self._live.change_stored(edit, partial(stored_settings.change, kind=kind, name=name))

    def _existing(self, stored: Stored, kind: SettingKind, name: str) -> StoredSetting:
        if row := stored.find(kind, name):
            return row
        if kind != "guard" and name in getattr(self._live.file, kind):
            raise Conflict("This is from the settings file, and can be changed only there.")
        raise NotFound("The console has no entry with this name.")

    def _checked(self, stored: Stored, draft: Draft) -> tuple[Entries, Settings]:
        """Return the entries and the settings that saving a draft would give, or refuse it."""
        old = stored.find(draft.kind, draft.name)
        row = row_for(draft, old, self._engine.config.cipher)
        entries = [other for other in stored.entries if other is not old]
        places = [index for index, other in enumerate(entries) if other.kind == draft.kind]
        if draft.position:
            place = (*places, len(entries))[min(draft.position - 1, len(places))]
        else:
            place = stored.entries.index(old) if old else len(entries)
        entries.insert(place, row)
        settings = self._live.combine(entries)
        if problem := self._problem(settings, row):
            raise problem
        self._check_others(stored, entries, settings)
        return entries, settings

    def _check_others(self, stored: Stored, entries: Entries, settings: Settings) -> None:
        """Refuse a change that would break an entry that works now."""
        before = self._live.combine(stored.entries)
        for row in entries:
            if (problem := self._problem(settings, row)) and not self._problem(before, row):
                entry = f"{row.kind}.{row.name}"
                raise Conflict(Text("That would break {entry}. {why}", entry=entry, why=problem))

    # Trying

    async def test(self, by: Person, draft: Draft) -> list[Finding]:
        settings, secrets = await self._with_draft(by, draft), self._engine.config.secrets
        if draft.kind == "models":
            checks = connection_checks.model(settings, draft.name)
        elif draft.kind == "channels":
            checks = connection_checks.channel(settings, draft.name, alone=False)
        else:
            checks = connection_checks.mcp_server(settings, draft.name, secrets, None)
        with self._masking(settings):
            try:
                async with asyncio.timeout(TEST_SECONDS):
                    found = await connection_checks.collect(checks)
            except TimeoutError:
                late = Text("No answer came within {seconds} s.", seconds=TEST_SECONDS)
                found = [Finding("problem", late)]
            return connection_checks.masked(found, secrets)

    async def list_models(self, by: Person, draft: Draft) -> list[str]:
        settings = await self._with_draft(by, draft)
        with self._masking(settings):
            names = await connection_checks.list_models(settings.models[draft.name], TEST_SECONDS)
            return self._engine.config.secrets.mask_json(names)

    async def try_call(self, by: Person, call: TypedCall, draft: Draft | None) -> Judgement:
        settings = await self._with_draft(by, draft)
        agents = await self._engine.read(lambda tx: tx.agents.find(order="id"))
        trial = Trial(settings, agents, self._engine.config.tools)
        try:
            tried = trial.typed_call(
                call.tool, call.arguments, call.person, call.agent, call.tenant, call.chat
            )
        except (Invalid, NotFound) as error:
            raise Invalid(str(error), field=f"call.{error.field}") from None
        verdict = tried.judged_by(trial.rules)
        lines = list(guard_report.explain(settings, trial.rules, tried))
        name = settings.console_name(verdict.rule) if verdict.rule else None
        lines = self._engine.config.secrets.mask_json(lines)
        return Judgement(verdict.action, verdict.rule, name, lines)

    async def _with_draft(self, by: Person, draft: Draft | None) -> Settings:
        require_operator(by)
        await self._live.catch_up()
        return self._checked(self._live.stored, draft)[1] if draft else self._live.current

    @contextlib.contextmanager
    def _masking(self, settings: Settings) -> Iterator[None]:
        """Mask a draft's secrets for a while. They may be mistyped, or never be saved."""
        secrets = self._engine.config.secrets
        new = {value for value in settings.secrets if secrets.mask(value) == value}
        for value in new:
            secrets.add(value)
        try:
            yield
        finally:
            for value in new - set(self._live.current.secrets):
                secrets.discard(value)
