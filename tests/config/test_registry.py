"""A new platform or provider needs only a folder with a `spec.py`."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from sayso.cli.setup.answers import Answers
from sayso.cli.setup.interview import Interview
from sayso.config import SettingsError, load, registry
from sayso.config.json_schema import json_schema
from sayso.wiring.channels import create_channel
from sayso.wiring.models import create_model

CHANNEL_SPEC = """
from pydantic import Field
from sayso.config.fields import Secret, Url, reveal
from sayso.config.registry import BuiltInOptions, ChannelSpec

class Options(BuiltInOptions):
    server: Url = Field(description="The relay's address.")
    token: Secret = Field(description="For a relay, its token.")

def create(name, options, public_url):
    from sayso.channels.telegram.channel import TelegramChannel
    return TelegramChannel(name, token=reveal(options.token), api_base=options.server)

variables = {"server": "RELAY_SERVER", "token": "RELAY_TOKEN"}
SPEC = ChannelSpec("relay", Options, create, variables, user_id_pattern="@.+")
"""
PROVIDER_SPEC = """
from sayso.adapters.models.openai.spec import CompatibleProvider

class Acme(CompatibleProvider):
    name, description, menu_line = "acme", "is made up.", "Acme"
    default_model, model_prefix, context_tokens = "acme-1", "acme", 4096
    addresses = ("http://127.0.0.1:1/v1",)

SPEC = Acme()
"""
VARIABLES = {"RELAY_SERVER": "http://127.0.0.1:1", "RELAY_TOKEN": "1:a", "ACME_API_KEY": "key"}


@pytest.fixture
def new_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    added = [
        ("sayso.channels", "relay", CHANNEL_SPEC),
        ("sayso.adapters.models", "acme", PROVIDER_SPEC),
    ]
    for package, name, text in added:
        (folder := tmp_path / package / name).mkdir(parents=True)
        (folder / "spec.py").write_text(text)
        module = importlib.import_module(package)
        monkeypatch.setattr(module, "__path__", [*module.__path__, str(folder.parent)])
    registry.built_in_channels.cache_clear()
    registry.providers.cache_clear()
    yield
    registry.built_in_channels.cache_clear()
    registry.providers.cache_clear()
    for package, name, _ in added:
        sys.modules.pop(f"{package}.{name}", None)
        sys.modules.pop(f"{package}.{name}.spec", None)


async def test_their_variables_turn_them_on_and_they_are_built(new_folders):
    settings = load(None, VARIABLES)
    assert set(settings.secrets) >= {"1:a", "key"}

    channel = create_channel("relay", settings.channels["relay"])
    model = await create_model(settings.models["default"], settings, print)
    await channel.close()
    await model.close()

    assert (channel.name, model.name, model.context_tokens) == ("relay", "acme-1", 4096)


def test_their_settings_are_checked_and_are_in_the_schema(new_folders):
    Path("sayso.toml").write_text('[channels.relay]\nadmins = ["ann"]')
    with pytest.raises(SettingsError, match="'ann' is not one person's id"):
        load(None, VARIABLES)

    validator = Draft7Validator(json_schema())
    assert validator.is_valid({"models": {"default": {"provider": "acme"}}})
    assert validator.is_valid({"channels": {"a": {"type": "relay", "server": "http://relay"}}})
    assert not validator.is_valid({"channels": {"a": {"type": "relay", "sever": "http://relay"}}})


def test_init_offers_them(new_folders, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    answers = Answers(Path("draft"), {"provider": "acme", "channels": "relay"}, asking=False)
    interview = Interview(Path("sayso.toml"), answers, checking=False)

    interview.choose_model()
    interview.choose_channels(set())
    interview.write(adding=False)

    settings = load(None, {})
    assert settings.models["default"].provider == "acme"
    assert settings.channels["relay"].options.server == VARIABLES["RELAY_SERVER"]


def test_reading_every_spec_imports_no_sdk():
    code = "import sys; from sayso.config.json_schema import json_schema; json_schema()\n"
    code += "print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {"sayso.channels.slack.spec", "sayso.adapters.models.openai.spec"} <= loaded
    assert not loaded & {"aiogram", "aiohttp", "anthropic", "discord", "nio", "openai", "slack_sdk"}
