"""Ask a model adapter directly, made from settings as the gateway would make it."""

import contextlib

from sayso.config import Settings
from sayso.config.models import ModelSettings
from sayso.runtime.core.values import Message, ToolCall
from sayso.runtime.ports.model import Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.wiring import models

SYSTEM, HI = Message("system", "Be brief."), Message("user", "hi")
LOOK = ToolSpec("look", "Look.", {"type": "object", "properties": {"at": {"type": "string"}}})
FOREIGN = Message(
    "assistant",
    calls=(ToolCall("call_1", "gone", {"a": 1}, extras={"extra_content": "theirs"}),),
    model="another",
    extras={"reasoning_content": "theirs"},
)


class Heard:
    def __init__(self):
        self.text = self.thought = ""

    def write(self, delta):
        self.text += delta

    def think(self, delta):
        self.thought += delta

    def restart(self):
        self.text = self.thought = ""


def answered(message, text="done", ok=True):
    """A message with calls, and their results."""
    return [message, *(Message("tool", text, call_id=call.id, ok=ok) for call in message.calls)]


class Asker:
    def __init__(self, model):
        self.model = model

    async def __call__(self, *history, system=SYSTEM, tools=(LOOK,), **more):
        self.heard = Heard()
        request = Request([system, *(history or [HI])], tools, **more)
        completion = await self.model.complete(request, self.heard)
        self.usage = completion.usage
        return completion.message


@contextlib.asynccontextmanager
async def askers(server):
    """Gives a function that makes an `Asker` for `server`, from any further settings."""
    async with contextlib.AsyncExitStack() as stack:

        async def make(**more):
            entry = ModelSettings.model_validate(server.settings | more)
            model = await models.create_model(entry, Settings(models={"default": entry}), print)
            stack.push_async_callback(model.close)
            return Asker(model)

        yield make
