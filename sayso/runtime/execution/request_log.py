"""Records each model call, so that its request can be rebuilt later.

Storing the requests themselves would copy the whole conversation at every turn, and would keep
facts that a person has since had deleted. So the record holds only references to the request's
inputs, and a digest of the bytes that were sent.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sayso.runtime.core import views
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Entry, Fact, Prompt, Run
from sayso.runtime.core.values import Json, digest
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.models import compaction, projection
from sayso.runtime.models.router import Attempt, Models
from sayso.runtime.people import memory
from sayso.runtime.ports.model import Request
from sayso.runtime.ports.store import Above, Store, Tx
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.unit_of_work import UnitOfWork

LONG_HISTORY = 50_000  # Characters. See `Request.is_long`.


@dataclass(frozen=True, slots=True)
class Recipe:
    """All the inputs of a model request, except the size of the model's window."""

    run_id: str
    entries: Sequence[Entry]
    system: str | None = None  # If None, the request asks for a summary of the entries.
    tools: Sequence[ToolSpec] = ()
    facts: Sequence[Fact] = ()
    instruction: str | None = None
    schema: Json | None = None
    may_call: bool = True

    @property
    def is_long(self) -> bool:
        return sum(len(entry.message.content) for entry in self.entries) >= LONG_HISTORY

    def request(self, files: Path, window: int) -> Request:
        if self.system is None:
            return compaction.request(self.entries, window)
        request = projection.project(
            self.system,
            memory.with_facts(self.entries, self.run_id, self.facts),
            run_id=self.run_id,
            window=window,
            tools=self.tools,
            instruction=self.instruction,
        )
        return replace(
            request, schema=self.schema, files=files, may_call=self.may_call, is_long=self.is_long
        )


def record(work: UnitOfWork, run: Run, recipe: Recipe | None, attempt: Attempt) -> None:
    """Store one attempt as a `model_call` event. A coding agent's request has no recipe."""
    inputs = recipe and {
        "prompt": _store_prompt(work.tx, run.tenant, recipe),
        "entries": _seq_ranges(recipe.entries),
        "facts": [fact.id for fact in recipe.facts],
        "instruction": recipe.instruction,
        "schema": recipe.schema,
        "mayCall": recipe.may_call,
        "window": attempt.window,
        "digest": _digest(attempt.sent) if attempt.sent else None,
    }
    first = attempt.first_word_at
    data = {
        "model": attempt.model,
        "seconds": round(attempt.ended_at - attempt.started_at, 4),
        "firstTokenSeconds": first and round(first - attempt.started_at, 4),
        "usage": views.usage(attempt.usage),
        "error": attempt.error and work.secrets.mask(attempt.error),
        views.PRIVATE: inputs,
    }
    work.emit(run, "model_call", data, at=attempt.ended_at)


async def request_sent(
    store: Store, models: Models, workspaces: Workspaces, run: Run, seq: int
) -> tuple[bytes, bool]:
    """Rebuild the request of the `model_call` event `seq`. Also return whether it is exact.

    It is not exact if a fact has been forgotten since, or if the model's settings have changed.
    """

    def read(tx: Tx) -> tuple[Json, Recipe]:
        call = tx.events.get(session_id=run.session_id, seq=seq, run_id=run.id, type="model_call")
        if call is None:
            raise NotFound("There is no such model call.")
        if call.data[views.PRIVATE] is None:
            raise NotFound("A coding agent made this request, so Sayso cannot rebuild it.")
        return call.data, _load_recipe(tx, run, call.data[views.PRIVATE])

    call, recipe = await store.read(read, in_thread=True)
    if (model := models.by_name.get(call["model"])) is None:
        raise NotFound(
            Text("The model {name} is no longer in the settings.", name=repr(call["model"]))
        )
    inputs = call[views.PRIVATE]
    body = await model.serialize(recipe.request(workspaces.root, inputs["window"]))
    return body, _digest(body) == inputs["digest"]


def _load_recipe(tx: Tx, run: Run, inputs: Json) -> Recipe:
    entries: list[Entry] = []
    for first, last in inputs["entries"]:
        found = tx.entries.find(
            session_id=run.session_id, seq=Above(first - 1), order="seq", limit=last - first + 1
        )
        entries += (entry for entry in found if entry.seq <= last)
    if inputs["prompt"] is None:
        return Recipe(run.id, entries)
    if (prompt := tx.prompts.get(key=inputs["prompt"])) is None:
        raise NotFound("This run was imported, and its system message did not come with it.")
    facts = tx.facts.find(tenant=run.tenant, id=tuple(inputs["facts"]), order="created_at")
    tools = [ToolSpec(**tool) for tool in prompt.tools]
    instruction, schema = inputs["instruction"], inputs["schema"]
    may_call = inputs.get("mayCall", True)
    return Recipe(run.id, entries, prompt.system, tools, facts, instruction, schema, may_call)


def _store_prompt(tx: Tx, tenant: str, recipe: Recipe) -> str | None:
    if recipe.system is None:
        return None
    key = digest(tenant, recipe.system, [tool.digest for tool in recipe.tools])
    if not tx.prompts.count(key=key):
        tools = tuple(map(asdict, recipe.tools))
        tx.prompts.add(Prompt(key=key, tenant=tenant, system=recipe.system, tools=tools))
    return key


def _seq_ranges(entries: Sequence[Entry]) -> list[list[int]]:
    """Return the first and last `seq` of each consecutive range of entries."""
    ranges: list[list[int]] = []
    for entry in entries:
        if ranges and ranges[-1][1] == entry.seq - 1:
            ranges[-1][1] = entry.seq
        else:
            ranges.append([entry.seq, entry.seq])
    return ranges


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:32]
