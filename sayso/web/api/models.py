"""Routes to list the configured models, test a model, and choose the default."""

from sayso.runtime.admin import default_model
from sayso.web.auth import caller, write_as_caller
from sayso.web.http import Body, Envelope, engine, envelope
from sayso.web.router import Routes
from sayso.web.schemas import Schema

routes = Routes("models", "/api/v1")


class ModelEntry(Schema):
    name: str
    model: str
    context_tokens: int
    fallback: str | None
    default: bool


class Trial(Schema):
    problem: str | None
    calls_tools: bool
    seconds: float


class Named(Body):
    name: str


@routes.get("/models")
async def list_model_entries() -> Envelope[list[ModelEntry]]:
    """List the models, by their names in the settings."""
    models = engine().config.models
    return envelope(
        [
            {"name": name, "model": model.name, "contextTokens": model.context_tokens}
            | {"fallback": models.fallbacks.get(name), "default": name == models.default}
            for name, model in models.by_name.items()
        ]
    )


@routes.post("/models/test")
async def test_model(body: Named) -> Envelope[Trial]:
    """Ask a model to call a tool, once. For the default tenant's admins."""
    return envelope(
        await default_model.test(
            engine().config.models, engine().config.secrets, caller(), body.name
        )
    )


@routes.put("/models/default")
async def choose_default_model(body: Named) -> Envelope[None]:
    """Choose the model for agents that name none. For the default tenant's admins."""
    await write_as_caller(default_model.choose, body.name)
    return envelope()
