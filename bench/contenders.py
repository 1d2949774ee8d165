"""How to start each gateway in an empty folder. Each function returns its command."""

import json
import os
import sys
from pathlib import Path

from tests.fakes.model import API_KEY
from tests.fakes.telegram import TOKEN


def relay(folder, telegram, model):
    script = Path(__file__).with_name("relay.py")
    return [sys.executable, script, telegram.url, TOKEN, model.url, API_KEY]


def sayso(folder, telegram, model):
    (folder / "sayso.toml").write_text(
        f"""
        server.port = 0
        models.default = {{ name = "fake", base_url = "{model.url}", api_key = "{API_KEY}" }}
        [channels.telegram]
        token = "{TOKEN}"
        api_base = "{telegram.url}"
        allow = ["*"]
        """
    )
    return [Path(sys.executable).with_name("sayso"), "serve"]


def astrbot(folder, telegram, model):
    """Its defaults, but for streaming, its rate limit and its telemetry."""
    server = {"id": "local", "type": "openai_chat_completion", "provider_type": "chat_completion"}
    server |= {"provider": "openai", "api_base": model.url, "key": [API_KEY]}
    served = {"id": "local/fake", "provider_source_id": "local", "model": "fake"}
    bot = {"id": "bot", "type": "telegram", "telegram_token": TOKEN}
    bot |= {"telegram_api_base_url": f"{telegram.url}/bot"}
    on = {"enable": True}
    settings = {
        "config_version": 5,
        "disable_metrics": True,
        "dashboard": {"host": "127.0.0.1"},
        "platform": [bot | on],
        "platform_settings": {"rate_limit": {"count": 100_000}},
        "provider_sources": [server | on],
        "provider": [served | on],
        "provider_settings": {"streaming_response": True},
    }
    (folder / ".astrbot").touch()
    (folder / "data").mkdir()
    (folder / "data/cmd_config.json").write_text(json.dumps(settings))
    return [os.environ["ASTRBOT"], "run"]


def installed():
    return [relay, *([astrbot] if "ASTRBOT" in os.environ else []), sayso]
