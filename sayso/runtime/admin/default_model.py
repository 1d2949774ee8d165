"""Tests a model's connection, and chooses the default model."""

import asyncio
import time

from sayso.runtime.core.errors import Forbidden, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Preference
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import DEFAULT_TENANT, Json, Message, Person
from sayso.runtime.models.router import Models, Silent
from sayso.runtime.ports.model import ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.unit_of_work import UnitOfWork

TEST_SECONDS = 25
NO_CALL = (
    "The model answered, but did not call the tool that it was asked to. Choose a model that can "
    "call tools, or check that its server parses tool calls."
)
_PING = ToolSpec("ping", "Check the connection.", {"type": "object", "properties": {}})
_TEST = Request(
    [Message("system", "You are being tested."), Message("user", "Call the ping tool.")], [_PING]
)


def choose(work: UnitOfWork, by: Person, name: str) -> None:
    _check(work.config.models, by, name)
    work.tx.preferences.put(Preference(tenant=DEFAULT_TENANT, name="default_model", value=name))
    work.audit("default_model", by, model=name)
    restore(work)


def restore(work: UnitOfWork) -> None:
    """Apply the stored choice of default model, after the commit."""
    if chosen := work.tx.preferences.get(tenant=DEFAULT_TENANT, name="default_model"):
        work.tx.after_commit(lambda: adopt(work.config.models, chosen.value))


def adopt(models: Models, name: str | None) -> None:
    """Make this model the default, unless it is no longer in the settings."""
    if name and name in models.by_name:
        models.default = name


async def test(models: Models, secrets: Secrets, by: Person, name: str) -> Json:
    """Send one small request that needs a tool call, without retries or the fallback."""
    _check(models, by, name)
    began, problem, calls = time.monotonic(), None, False
    try:
        async with asyncio.timeout(TEST_SECONDS):
            await models.find_facts(name, load=True)
            calls = bool((await models.by_name[name].complete(_TEST, Silent())).message.calls)
        if not calls:
            problem = NO_CALL
    except ModelError as error:
        problem = secrets.mask(str(error))
    except TimeoutError:
        problem = f"It gave no answer within {TEST_SECONDS} s."
    return {"problem": problem, "callsTools": calls, "seconds": round(time.monotonic() - began, 2)}


def _check(models: Models, by: Person, name: str) -> None:
    if not by.hosts:
        raise Forbidden("All tenants share the models, so only the default one's admins may.")
    if name not in models.by_name:
        raise NotFound(Text("There is no model {name}.", name=repr(name)), field="name")
