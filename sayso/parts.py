"""Make each part from its settings. An SDK is imported only here, and only if it is configured."""

import fnmatch
import logging
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from sayso.adapters.tools import files
from sayso.adapters.tools.clock import CurrentTime
from sayso.adapters.tools.sandbox import Sandbox
from sayso.adapters.tools.shell import Shell
from sayso.channels.port import Channel
from sayso.config import Settings
from sayso.config.providers import PROVIDERS
from sayso.config.schema import ChannelSettings, GuardRule, ModelSettings
from sayso.datadir import CannotStart
from sayso.runtime.delegation import Delegate
from sayso.runtime.guard import Guard, Rule
from sayso.runtime.ports.model import Model
from sayso.runtime.ports.tool import Tool
from sayso.runtime.records import Policy
from sayso.runtime.values import Address, Json

log = logging.getLogger(__name__)

OLLAMA_PORT = 11434


class BadRule(Exception):
    """A guard rule that could never match, which whoever wrote it cannot have meant."""


def channel(name: str, settings: ChannelSettings) -> Channel:
    match settings.type:
        case "telegram":
            from sayso.channels.telegram import TelegramChannel

            return TelegramChannel(name, **settings.tokens, api_base=settings.api_base)
        case "slack":
            from sayso.channels.slack import SlackChannel

            return SlackChannel(name, **settings.tokens, api_base=settings.api_base)
        case "discord":
            from sayso.channels.discord import DiscordChannel

            return DiscordChannel(
                name,
                **settings.tokens,
                api_base=settings.api_base,
                gateway_url=settings.gateway_url,
            )


async def model(entry: ModelSettings, settings: Settings, say: Callable[[str], None]) -> Model:
    if entry.provider == "embedded":
        from sayso.adapters.models import embedded

        folder = settings.data_dir / "models"
        return await embedded.start(
            entry.name, folder=folder, context_tokens=entry.context_tokens, say=say
        )
    return _remote_model(entry)


def _remote_model(entry: ModelSettings) -> Model:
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
        key_advice=f"Check the model's {checks}.",
    )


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


def tools(settings: Settings) -> dict[str, Tool]:
    built_in: list[Tool] = [
        CurrentTime(ZoneInfo(settings.timezone) if settings.timezone else None),
        files.ReadFile(),
        files.ListFiles(),
        files.WriteFile(),
        files.EditFile(),
        _shell(settings),
        Delegate(),
    ]
    return {tool.spec.name: tool for tool in built_in}


def _shell(settings: Settings) -> Shell:
    shell = settings.shell
    sandbox = None if shell.sandbox == "off" else Sandbox(shell.network, shell.mounts)
    if obstacle := sandbox and sandbox.obstacle():
        if shell.sandbox == "required":
            raise CannotStart(f'[shell] sandbox is "required", but {obstacle}.')
        log.warning(
            "Commands will run without a sandbox, because %s. "
            "Cards say so, and only exact allow rules apply to shell.",
            obstacle,
        )
        sandbox = None
    return Shell(sandbox, env=shell.env, timeout=shell.timeout, unconfined=bool(obstacle))


def guard(settings: Settings, tools: Mapping[str, Tool]) -> Guard:
    for number, rule in enumerate(settings.guard, 1):
        _check_rule(number, rule, tools)
    return Guard([Rule(r.tool, r.action, r.match, _policy(r)) for r in settings.guard])


def _check_rule(number: int, rule: GuardRule, tools: Mapping[str, Tool]) -> None:
    """A mistyped deny would forbid nothing. A mistyped allow is only useless."""
    covered = [tool.spec for name, tool in tools.items() if fnmatch.fnmatchcase(name, rule.tool)]
    arguments = {name for spec in covered for name in spec.parameters.get("properties", ())}
    if not covered:
        fault = f"tool: no tool matches {rule.tool!r}. The tools are: {', '.join(tools)}"
    elif unknown := rule.match.keys() - arguments:
        known = ", ".join(sorted(arguments)) or "none"
        fault = f"match: {rule.tool} has no argument {min(unknown)!r}. It has: {known}"
    else:
        return
    if rule.action != "allow":
        raise BadRule(f"guard[{number}].{fault}.")
    log.warning("guard[%d].%s.", number, fault)


def _policy(rule: GuardRule) -> Policy:
    notify = None
    if rule.notify:
        channel_name, _, chat = rule.notify.partition(":")
        notify = Address(channel_name, chat)
    return Policy(tuple(dict.fromkeys(rule.approvers)), rule.quorum, rule.self_approval, notify)
