"""What Claude Code and Codex each need in order to run behind the proxy, and to ask."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from sayso.runtime.core.values import Json

PLACEHOLDER_KEY = "added-by-the-proxy"


@dataclass(frozen=True, kw_only=True)
class Preset:
    title: str = ""
    program: str = ""
    package: str = ""  # Its name on npm.
    provider: str = ""  # The provider whose API it speaks.
    mode: str | None = None  # The session mode in which it asks before it changes anything.
    # Takes the proxy's address and the model's name, and returns its own variables.
    variables: Callable[[str, str], dict[str, str]] = lambda url, model: {}
    session_options: Json = field(default_factory=dict)  # Sent as `_meta` with each session.

    @property
    def install_command(self) -> str:
        return f"npm install -g {self.package}"


def usual_variables(url: str, model: str) -> dict[str, str]:
    """The variables from which the providers' own SDKs take an address and a key."""
    return {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": PLACEHOLDER_KEY,
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": PLACEHOLDER_KEY,
        "SAYSO_MODEL": model,
    }


def _claude_variables(url: str, model: str) -> dict[str, str]:
    switches = (
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",  # Its process ends with its turn.
        "CLAUDE_CODE_DISABLE_CRON",
        "CLAUDE_CODE_ENABLE_TODO_TOOLS",  # They make the plan that the chat shows.
        "CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD",
        # Each command then starts at the top of the workspace, as its card and its rules assume.
        "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR",
        "DISABLE_AUTOUPDATER",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_TELEMETRY",
    )
    return dict.fromkeys(switches, "1") | {"ANTHROPIC_MODEL": model}


def _codex_variables(url: str, model: str) -> dict[str, str]:
    provider = {
        "name": "Sayso",
        "base_url": f"{url}/v1",
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
    }
    config = {
        "model": model,
        "model_provider": "sayso",
        "model_providers": {"sayso": provider},
        "web_search": "disabled",
        "tools": {"update_plan": {"enabled": True}},
        "project_doc_max_bytes": 0,  # Sayso gives it AGENTS.md, from the real folder.
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "features": {"plugins": False, "apps": False},
        "otel": {"metrics_exporter": "none"},
    }
    return {
        "CODEX_CONFIG": json.dumps(config),
        "MODEL_PROVIDER": "sayso",
        "DEFAULT_AUTH_REQUEST": json.dumps({"methodId": "api-key"}),
        "NO_BROWSER": "1",
    }


PRESETS = {
    "claude": Preset(
        title="Claude Code",
        program="claude-agent-acp",
        package="@agentclientprotocol/claude-agent-acp",
        provider="anthropic",
        mode="default",
        variables=_claude_variables,
        # Settings files in the workspace could otherwise allow calls and run hooks unasked.
        session_options={
            "claudeCode": {
                "options": {
                    "settingSources": [],
                    "additionalDirectories": ["/workspace"],  # So that it still reads CLAUDE.md.
                    "disallowedTools": ["WebFetch", "WebSearch", "ScheduleWakeup"],
                }
            }
        },
    ),
    "codex": Preset(
        title="Codex",
        program="codex-acp",
        package="@agentclientprotocol/codex-acp",
        provider="openai",
        mode="read-only",
        variables=_codex_variables,
    ),
}
