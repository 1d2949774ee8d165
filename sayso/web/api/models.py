"""The models of the settings: list them, try one, and choose the default."""

from sayso.runtime.admin import default_model
from sayso.web.auth import caller, write_as_caller
from sayso.web.http import Answer, Body, answer, engine
from sayso.web.router import Routes
from sayso.web.schemas import Shape

routes = Routes("models", "/api/v1")


class ModelEntry(Shape):
    name: str
    model: str
    context_tokens: int
    fallback: str | None
    default: bool


class Trial(Shape):
    problem: str | None
    calls_tools: bool
    seconds: float


class Named(Body):
    name: str


@routes.get("/models")
async def list_model_entries() -> Answer[list[ModelEntry]]:
    """List the models, by their names in the settings."""
    models = engine().config.models
    return answer(
        [
            {"name": name, "model": model.name, "contextTokens": model.context_tokens}
            | {"fallback": models.fallbacks.get(name), "default": name == models.default}
            for name, model in models.by_name.items()
        ]
    )


@routes.post("/models/test")
async def test_model(body: Named) -> Answer[Trial]:
    """Ask a model to call a tool, once. For the default tenant's admins."""
    return answer(
        await default_model.test(
            engine().config.models, engine().config.secrets, caller(), body.name
        )
    )


@routes.put("/models/default")
async def choose_default_model(body: Named) -> Answer[None]:
    """Choose the model that answers where none is named. For the default tenant's admins."""
    await write_as_caller(default_model.choose, body.name)
    return answer()
