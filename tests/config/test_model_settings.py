"""Which models the settings and the environment make, and where each key may go."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from sayso.config import Settings, SettingsError, load
from sayso.wiring.models import announce, load_models

KEYS = {"OPENAI_API_KEY": "key-o", "ANTHROPIC_API_KEY": "key-a", "DASHSCOPE_API_KEY": "key-d"}
LOCAL = "http://127.0.0.1:1"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(default=None, **environment):
        if default is not None:
            Path("sayso.toml").write_text(f"[models.default]\n{default}")
        return load(None, environment).models

    return read


def key(model):
    return model.api_key and model.api_key.get_secret_value()


@pytest.mark.parametrize(
    ("variable", "provider", "name", "host"),
    [
        ("ANTHROPIC_API_KEY", "anthropic", "claude-sonnet-5-6", "api.anthropic.com"),
        ("DASHSCOPE_API_KEY", "dashscope", "qwen-plus", "dashscope.aliyuncs.com"),
    ],
)
def test_a_key_switches_its_provider_on(read, variable, provider, name, host):
    [model] = read(**{variable: "key"}).values()
    assert (model.provider, model.name, key(model)) == (provider, name, "key")
    assert model.address.startswith(f"https://{host}")
    assert read(**{variable: "key"}, SAYSO_MODEL="other")["default"].name == "other"
    assert read('thinking = "low"', **{variable: "key"})["default"].provider == provider


def test_with_several_keys_the_others_go_by_their_providers_names(read):
    keys = {name: key(model) for name, model in read(**KEYS).items()}
    assert keys == {"default": "key-o", "anthropic": "key-a", "dashscope": "key-d"}
    assert list(read('provider = "embedded"', **KEYS)) == ["default"]


@pytest.mark.parametrize(
    ("more", "provider", "name"),
    [
        ({"SAYSO_MODEL": "claude-opus-5-6"}, "anthropic", "claude-opus-5-6"),
        ({"SAYSO_MODEL": "DashScope"}, "dashscope", "qwen-plus"),
        ({"SAYSO_MODEL": "qwen3:8b", "OPENAI_BASE_URL": LOCAL}, "openai", "qwen3:8b"),
    ],
)
def test_sayso_model_also_chooses_among_the_keys(read, more, provider, name):
    models = read(**KEYS, **more)
    assert (models["default"].provider, models["default"].name, len(models)) == (provider, name, 3)


@pytest.mark.parametrize("provider", ["anthropic", "dashscope"])
def test_a_key_goes_only_to_the_server_that_it_was_meant_for(read, provider):
    table, named = f'provider = "{provider}"\n', {f"{provider.upper()}_BASE_URL": LOCAL}
    assert key(read(f'{table}base_url = "{LOCAL}"', **KEYS)["default"]) is None
    assert key(read(f'{table}base_url = "{LOCAL}/"', **KEYS, **named)["default"])
    assert read(table, **KEYS, **named)["default"].address == LOCAL


def test_a_region_is_an_address(read):
    table = 'provider = "DashScope"\nregion = "Singapore"'
    model = read(table, **KEYS)["default"]
    assert "dashscope-intl" in model.address and key(model) == "key-d"
    with pytest.raises(SettingsError, match="is for the server in DASHSCOPE_BASE_URL"):
        read(table, **KEYS, DASHSCOPE_BASE_URL=LOCAL)


def test_a_table_named_after_a_provider_is_that_provider(read):
    models = read('fallback = "anthropic"\n[models.anthropic]', **KEYS)
    assert (models["anthropic"].provider, key(models["anthropic"])) == ("anthropic", "key-a")


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ('provider = "anthropic"', "or set ANTHROPIC_API_KEY"),
        ('provider = "claude"', "'openai', 'anthropic', 'dashscope' or 'embedded'"),
        ('api_key = "k"\nthinking = "lots"', "thinking: Input should be 'off', 'on', 'low'"),
        ('api_key = "k"\nregion = "beijing"', 'region goes only with provider = "dashscope"'),
        ('provider = "dashscope"\napi_key = "k"\nregion = "mars"', "'beijing', 'singapore'"),
        (f'provider = "dashscope"\nregion = "beijing"\nbase_url = "{LOCAL}"', "Keep one"),
        ('api_key = "k"\nmax_tokens = 0', "max_tokens: Input should be greater"),
        ('api_key = "k"\nmax_tokens = 9000\ncontext_tokens = 8000', "leaves no room"),
        ('api_key = "k"\nparameters = { stream = false }', "parameters cannot hold stream"),
        ('base_url = "http://host/v1 /chat"', "base_url: it holds a space"),
        ('base_url = "http://host/v1/messages"\nprovider = "openai"', "base_url ends in /messages"),
        ('api_key = "k"\nheaders = { "a b" = "c" }', "headers cannot hold 'a b'"),
        ('api_key = "k"\nheaders = { a = "Bearer $KEY" }', "headers.a: it holds a variable"),
        ('provider = "anthropic"\napi_key = "k"\napi = "responses"', "api does not go with"),
        ('provider = "embedded"\nthinking = true', "takes neither thinking"),
    ],
)
def test_what_is_unclear_names_the_fix(read, table, told):
    with pytest.raises(SettingsError) as caught:
        read(table)
    assert told in str(caught.value) and "models.default" in str(caught.value)


async def test_the_embedded_model_ignores_a_base_url(read, monkeypatch):
    async def start(name, **options):
        return SimpleNamespace(name="local", close=AsyncMock())

    monkeypatch.setattr("sayso.adapters.models.embedded.start", start)
    settings = Settings(models=read(f'provider = "embedded"\nbase_url = "{LOCAL}"'))
    said = []
    announce(await load_models(settings, said.append, {}), said.append)
    assert said == ["Model: local (embedded)"]


def test_anthropics_sdk_is_not_imported_for_other_providers():
    code = "import sys, sayso.wiring.models, sayso.adapters.models.openai.model\n"
    code += "print('anthropic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("pasted", "name", "address", "responses"),
    [
        ("https://api.openai.com", "gpt-6", "https://api.openai.com/v1", True),
        ("https://proxy.example/v1/responses", "m", "https://proxy.example/v1", True),
        ("https://openrouter.ai", "m", "https://openrouter.ai/api/v1", False),
        ("https://r.openai.azure.com/", "gpt-6", "https://r.openai.azure.com/openai/v1", True),
        ("https://r.openai.azure.com/", "grok", "https://r.openai.azure.com/openai/v1", False),
        (
            "https://w.maas.aliyuncs.com",
            "m",
            "https://w.maas.aliyuncs.com/compatible-mode/v1",
            False,
        ),
    ],
)
def test_a_pasted_address_gives_the_base_and_the_api(read, pasted, name, address, responses):
    table = f'base_url = "{pasted}"\nname = "{name}"\napi_key = "k"'
    model = read(table)["default"]
    assert (model.address, model.spec.uses_responses(model)) == (address, responses)
    model = read(f'{table}\napi = "chat"')["default"]
    assert not model.spec.uses_responses(model)


def test_a_pasted_messages_address_means_anthropic(read):
    model = read('base_url = "https://api.anthropic.com/v1/messages"', **KEYS)["default"]
    assert (model.provider, key(model)) == ("anthropic", "key-a")


@pytest.mark.parametrize(
    ("host", "seconds"),
    [("localhost", 600), ("[::1]", 600), ("10.0.0.7", 600), ("ollama", 600), ("a.example", 120)],
)
def test_a_server_nearby_gets_a_patient_timeout(read, host, seconds):
    table = f'base_url = "http://{host}:8000/v1"'
    assert read(table)["default"].effective_timeout == seconds
    assert read(f'{table}\ntimeout = "5s"')["default"].effective_timeout == 5
