"""The models."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping

from sayso.config import Settings
from sayso.config.providers import PROVIDERS
from sayso.config.schema import ModelSettings
from sayso.datadir import CannotStart
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import Json, digest
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.models.router import Models
from sayso.runtime.ports.model import Model, ModelError
from sayso.runtime.tools.toolbox import Condition, Toolbox
from sayso.wiring.model_facts import FactFinder, stated_price


@contextlib.asynccontextmanager
async def opened(
    settings: Settings, toolbox: Toolbox, say: Callable[[str], None]
) -> AsyncIterator[Models]:
    models, fallbacks, prices, finders, adaptations = {}, {}, {}, {}, {}
    async with contextlib.AsyncExitStack() as stack:
        for name, entry in settings.models.items():
            adaptations[name] = Adaptations(_fingerprint(entry))
            try:
                models[name] = await model(entry, settings, say, adaptations[name])
            except ModelError as error:
                raise CannotStart(str(error)) from None
            stack.push_async_callback(models[name].close)
            if entry.fallback:
                fallbacks[name] = entry.fallback
            if price := stated_price(entry):
                prices[name] = price
            if entry.provider != "embedded":
                finders[name] = FactFinder(entry, adaptations[name])
        toolbox.report(lambda: _refused_tools(models, toolbox))
        say(f"Model: {models['default'].name} ({settings.models['default'].provider})")
        if others := [f"{name} ({one.name})" for name, one in models.items() if name != "default"]:
            say(f"Also, for /model and for agents: {', '.join(others)}")
        yield Models(models, fallbacks, prices, finders, adaptations)


async def model(
    entry: ModelSettings,
    settings: Settings,
    say: Callable[[str], None],
    adaptations: Adaptations | None = None,
) -> Model:
    if entry.provider == "embedded":
        from sayso.adapters.models import embedded

        folder = settings.data_dir / "models"
        return await embedded.start(
            entry.name, folder=folder, context_tokens=entry.context_tokens, say=say
        )
    return remote_model(entry, adaptations)


def remote_model(entry: ModelSettings, adaptations: Adaptations | None = None) -> Model:
    common: Json = {
        "base_url": entry.address,
        "query": dict(entry.endpoint.query),
        "api_key": entry.key,
        "headers": entry.plain_headers,
        "context_tokens": entry.context_tokens or PROVIDERS[entry.provider].context_tokens,
        "timeout": entry.patience,
        "vision": entry.vision,
        "adaptations": adaptations,
    }
    if entry.provider == "anthropic":
        from sayso.adapters.models.anthropic import AnthropicModel

        return AnthropicModel(
            entry.model_name,
            max_tokens=entry.max_tokens,
            thinking=entry.thinking,
            parameters=entry.parameters,
            **common,
        )
    from sayso.adapters.models.openai import OpenAIModel, ResponsesModel

    checks = "api_key and region" if entry.provider == "dashscope" else "api_key"
    return (ResponsesModel if entry.uses_responses else OpenAIModel)(
        entry.model_name,
        parameters=_chat_parameters(entry) | entry.parameters,
        key_advice=Text("Check the model's {keys}.", keys=checks),
        **common,
    )


def _fingerprint(entry: ModelSettings) -> str:
    """Of the settings that lessons depend on. It holds no secret."""
    ignored = {"api_key", "headers", "base_url", "fallback", "price", "timeout"}
    address = entry.base_url and entry.address
    return digest(address, entry.model_dump(mode="json", exclude=ignored, exclude_defaults=True))


def _refused_tools(models: Mapping[str, Model], toolbox: Toolbox) -> Iterator[Condition]:
    from sayso.adapters.models.remote import RemoteModel

    remote = {name: one for name, one in models.items() if isinstance(one, RemoteModel)}
    for name, tool in toolbox.items():
        if refusing := [key for key, one in remote.items() if one.refuses(tool.spec)]:
            problem = f"The model {', '.join(refusing)} refuses its schema, and goes without it."
            yield Condition("tool", name, "", problem, tool.tenants)


def _chat_parameters(entry: ModelSettings) -> Json:
    """`max_tokens` and `thinking`, as a chat-completions server spells them."""
    at_openai = entry.endpoint.at_openai or entry.endpoint.at_azure or entry.uses_responses
    parameters: Json = {}
    if entry.max_tokens:
        parameters["max_completion_tokens" if at_openai else "max_tokens"] = entry.max_tokens
    if entry.thinking is None:
        return parameters
    switch = {"enable_thinking": entry.thinking != "off"}
    if entry.provider == "dashscope" and not entry.uses_responses:
        return parameters | switch
    efforts = {"off": "none", "on": "medium"}
    parameters["reasoning_effort"] = efforts.get(entry.thinking, entry.thinking)
    if not at_openai:  # vLLM and llama.cpp leave the switch to the model's chat template.
        parameters["chat_template_kwargs"] = switch
    return parameters
