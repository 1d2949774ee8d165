"""The models."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from urllib.parse import urlsplit

from sayso.config import Settings
from sayso.config.providers import PROVIDERS
from sayso.config.schema import ModelSettings
from sayso.datadir import CannotStart
from sayso.runtime.models import Models, Price
from sayso.runtime.ports.model import Model, ModelError
from sayso.runtime.tools.box import Condition, Toolbox
from sayso.runtime.values import Json

log = logging.getLogger(__name__)

OLLAMA_PORT = 11434


@contextlib.asynccontextmanager
async def opened(
    settings: Settings, toolbox: Toolbox, say: Callable[[str], None]
) -> AsyncIterator[Models]:
    models, fallbacks, prices = {}, {}, {}
    async with contextlib.AsyncExitStack() as stack:
        for name, entry in settings.models.items():
            try:
                models[name] = await model(entry, settings, say)
            except ModelError as error:
                raise CannotStart(str(error)) from None
            stack.push_async_callback(models[name].close)
            if entry.fallback:
                fallbacks[name] = entry.fallback
            if price := entry.price:
                cached = price.input if price.cached is None else price.cached
                prices[name] = Price(price.input, price.output, cached)
        toolbox.report(lambda: _refused_tools(models, toolbox))
        say(f"Model: {models['default'].name} ({settings.models['default'].provider})")
        if others := [f"{name} ({one.name})" for name, one in models.items() if name != "default"]:
            say(f"Also, for /model and for agents: {', '.join(others)}")
        yield Models(models, fallbacks, prices)


async def model(entry: ModelSettings, settings: Settings, say: Callable[[str], None]) -> Model:
    if entry.provider == "embedded":
        from sayso.adapters.models import embedded

        folder = settings.data_dir / "models"
        return await embedded.start(
            entry.name, folder=folder, context_tokens=entry.context_tokens, say=say
        )
    return remote_model(entry)


def remote_model(entry: ModelSettings) -> Model:
    provider = PROVIDERS[entry.provider]
    name = entry.name or provider.model
    api_key = entry.api_key.get_secret_value() if entry.api_key else "none"
    context_tokens = entry.context_tokens or provider.context_tokens
    if entry.provider == "anthropic":
        from sayso.adapters.models.anthropic import AnthropicModel

        return AnthropicModel(
            name,
            base_url=entry.address,
            api_key=api_key,
            context_tokens=context_tokens,
            timeout=entry.timeout,
            max_tokens=entry.max_tokens,
            thinking=entry.thinking,
            parameters=entry.parameters,
            vision=entry.vision,
        )
    from sayso.adapters.models.openai import OpenAIModel

    if urlsplit(entry.address).port == OLLAMA_PORT and not entry.context_tokens:
        log.warning(
            "Ollama silently drops what does not fit its window. "
            "Set context_tokens for %s to the server's OLLAMA_CONTEXT_LENGTH.",
            name,
        )
    checks = "api_key and region" if entry.provider == "dashscope" else "api_key"
    return OpenAIModel(
        name,
        base_url=entry.address,
        api_key=api_key,
        context_tokens=context_tokens,
        timeout=entry.timeout,
        parameters=_chat_parameters(entry) | entry.parameters,
        vision=entry.vision,
        key_advice=f"Check the model's {checks}.",
    )


def _refused_tools(models: Mapping[str, Model], toolbox: Toolbox) -> Iterator[Condition]:
    from sayso.adapters.models.remote import RemoteModel

    remote = {name: one for name, one in models.items() if isinstance(one, RemoteModel)}
    for name, tool in toolbox.items():
        if refusing := [key for key, one in remote.items() if one.refuses(tool.spec)]:
            problem = f"The model {', '.join(refusing)} refuses its schema, and goes without it."
            yield Condition("tool", name, "", problem, tool.tenants)


def _chat_parameters(entry: ModelSettings) -> Json:
    """`max_tokens` and `thinking`, as a chat-completions server spells them."""
    at_openai = entry.address.rstrip("/") in PROVIDERS["openai"].addresses
    parameters: Json = {}
    if entry.max_tokens:
        parameters["max_completion_tokens" if at_openai else "max_tokens"] = entry.max_tokens
    if entry.thinking is None:
        return parameters
    switch = {"enable_thinking": entry.thinking != "off"}
    if entry.provider == "dashscope":
        return parameters | switch
    efforts = {"off": "none", "on": "medium"}
    parameters["reasoning_effort"] = efforts.get(entry.thinking, entry.thinking)
    if not at_openai:  # vLLM and llama.cpp leave the switch to the model's chat template.
        parameters["chat_template_kwargs"] = switch
    return parameters
