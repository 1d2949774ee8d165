"""The stand-in for the default model, on a gateway that has none yet."""

from sayso.runtime.ports.model import Completion, Listener, ModelError, Request


class NoModel:
    name = "none"
    context_tokens = 128_000

    async def complete(self, request: Request, listener: Listener) -> Completion:
        raise ModelError("No model is set up yet. The operator can add one in the console.")

    async def serialize(self, request: Request) -> bytes:
        return b"{}"

    async def close(self) -> None:
        pass
