"""Settings: as people really type them, and what they are told when something is unclear."""

import re
from pathlib import Path

import pytest

from sayso.config import SettingsError, load

CLEAN = """\
data_dir = "data"
[server]
port = 9000
[channels.ops]
type = "telegram"
token = "${BOT}"
admins = ["4711"]
[approvals]
timeout = "30m"
[[guard]]
tool = "shell"
action = "deny"
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text=None, **environment):
        if text is not None:
            Path("sayso.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(None, environment)

    return read


def test_a_clean_file(read, tmp_path):
    settings = read(CLEAN, BOT="1:abc")
    assert (settings.data_dir, settings.approvals.timeout) == (tmp_path / "data", 1800)
    assert settings.channels["ops"].secrets == ["1:abc"] and "1:abc" not in repr(settings)


@pytest.mark.parametrize(
    "untidy",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace('"telegram"', '" Telegram "').replace('"deny"', '"DENY"'),
        CLEAN.replace("[server]\nport", "[Server]\nPORT").replace("token", "Token"),
        CLEAN.replace('"4711"', "4711").replace("9000", '"9000"').replace("30m", "30 M"),
    ],
)
def test_an_untidy_file_means_the_same(read, untidy):
    assert read(untidy, BOT=" 1:abc\r") == read(CLEAN, BOT="1:abc")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("[server]\nprot = 1", "server.prot: unknown key. Did you mean port?"),
        ('[server]\ndata_dir = "x"', "server.data_dir: it belongs at the top"),
        ("port = 1", "port: it belongs under [server]"),
        ("[server]\nport = 70000", "server.port: Input should be less than"),
        (
            "[approvals]\ntimeout = 30",
            'approvals.timeout: 30 is not a duration. Write it like "90s"',
        ),
        (
            '[[guard]]\ntool = "a"\naction = "maybe"',
            "guard[1].action: Input should be 'allow', 'ask'",
        ),
        ('[[guard]]\ntool = "a"', "guard[1].action: it is missing"),
        ('[guard]\ntool = "a"', "guard: it should be a list"),
        (
            '[[guard]]\ntool = "a"\naction = "allow"\nquorum = 2',
            'quorum goes only with action = "ask"',
        ),
        (
            '[[guard]]\ntool = "a"\naction = "ask"\napprovers = ["tg:1"]',
            "guard[1].approvers: 'tg:1'",
        ),
        (
            '[[guard]]\ntool = "a"\naction = "ask"\napprovers = ["web:a"]\nquorum = 2',
            "more than its approvers",
        ),
        ('[channels.a]\ntype = "slack"\ntoken = "x"', "channels.a: token is not a key of slack"),
        ('[channels.a]\ntoken = "x"', "channels.a.type: it is missing"),
        ('[channels.slack]\nbot_tokn = "x"', "unknown key. Did you mean bot_token?"),
        ('bot_token = "x"', "bot_token: it belongs under [channels.NAME]"),
        ('region = "beijing"', "region: it belongs under [models.NAME]"),
        ('[channels.a]\ntype = "discord"', "channels.a: discord needs token"),
        ('[channels.a]\ntype = "discord"\ntoken = "${GONE}"', "channels.a.token: GONE is not set"),
        (
            '[channels.a]\ntype = "discord"\ntoken = "two words"',
            "channels.a.token: it is empty, or holds a space",
        ),
        ('[models.big]\nprovider = "embedded"', "must be [models.default]"),
        (
            '[models.default]\nbase_url = "localhost:8000"',
            "models.default.base_url: it is not an address",
        ),
        (
            '[models.default]\nprovider = "embedded"\nfallback = "spare"',
            "models.default.fallback: no such model",
        ),
        ('[workspaces.a]\npath = "absent"', "absent does not exist"),
        ('timezone = "Mars/Olympus"', "timezone: 'Mars/Olympus' is not a time zone"),
        ("data_dir = “data”", "not valid TOML: Invalid value (at line 1"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("a." * 300 + "a = 1", "nested too deeply"),
        ("server = 1", "server: it should be a [table]"),
        ('data_dir = "data"'.encode("utf-16"), "it is not UTF-8"),
    ],
)
def test_what_is_unclear_is_an_error_that_names_the_file_and_the_key(read, text, told):
    with pytest.raises(SettingsError) as caught:
        read(text)
    assert str(caught.value).startswith("sayso.toml: ") and told in str(caught.value)
    assert "two words" not in str(caught.value)


def test_no_file_and_no_key_means_the_embedded_model_and_no_channel(read):
    settings = read()
    assert (settings.models["default"].provider, settings.channels) == ("embedded", {})


def test_each_variable_switches_its_part_on(read):
    Path(".env").write_bytes(
        b'\xef\xbb\xbfOPENAI_API_KEY = "from-the-file"\r\nSAYSO_MODEL=small\r\n'
    )
    settings = read(SAYSO_MODEL="large", TELEGRAM_BOT_TOKEN="1:a", DISCORD_BOT_TOKEN="")
    model = settings.models["default"]
    assert (model.provider, model.name, list(settings.channels)) == (
        "openai",
        "large",
        ["telegram"],
    )
    assert "from-the-file" in settings.secrets


def test_a_channels_table_may_leave_its_token_to_the_environment(read):
    settings = read("[channels.telegram]\nallow = [7]", TELEGRAM_BOT_TOKEN="1:a")
    channel = settings.channels["telegram"]
    assert (channel.allow, channel.options.token.get_secret_value()) == (["7"], "1:a")


def test_another_platforms_switch_may_be_off(read):
    settings = read("[channels.discord]\nwebhook = false", DISCORD_BOT_TOKEN="a")
    assert list(settings.channels) == ["discord"] and not settings.webhook_channels


def test_openais_key_goes_to_no_other_server(read):
    settings = read(
        '[models.default]\nname = "m"\nbase_url = "http://127.0.0.1:1/v1"', OPENAI_API_KEY="sk-1"
    )
    assert settings.models["default"].api_key is None


def test_half_a_slack_and_a_broken_dotenv_are_errors(read):
    with pytest.raises(SettingsError, match="set SLACK_APP_TOKEN too"):
        read(SLACK_BOT_TOKEN="xoxb-1")
    Path(".env").write_text("A=1\nOPENAI_API_KEY sk-1\n")
    with pytest.raises(SettingsError, match=r"^\.env: line 2 should read NAME=value\.$"):
        read()


def test_every_table_gives_its_secrets_to_be_masked(tmp_path):
    (path := tmp_path / "sayso.toml").write_text("""
        redis_url = "redis://:of-redis@cache"
        rocketmq = {endpoints = "mq:8081", access_key = "plain", secret_key = "of-mq"}
        server.admin_token = "of-the-server"
        models.default.api_key = "of-a-model"
        channels.telegram = {token = "of-a-bot", proxy = "http://me:of-a-proxy@host"}
        mcp.desk.url = "https://d.example"
        mcp.desk.oauth = {issuer = "https://d.example", client_id = "a", client_secret = "of-mcp"}
        shell.env = {A_TOKEN = "of-the-shell", COLOUR = "plain"}
        web = {search = "brave", search_key = "of-search"}
        voice.api_key = "of-voice"
        knowledge.embeddings = {model = "m", base_url = "https://e.example", api_key = "of-vectors"}
        telemetry.metrics_token = "of-metrics"
    """)
    secrets = load(path, {}).secrets
    assert set(re.findall(r"of-[a-z-]+", path.read_text())) <= set(secrets)
    assert "plain" not in secrets


@pytest.mark.parametrize(
    ("value", "token"),
    [
        ("${OUTER}", "outer-token"),
        ('"${EARLIER}-${OUTER}" # joined', "earlier-token-outer-token"),
        ("$EARLIER", "earlier-token"),
        ("${UNSET:-the-default}", "the-default"),
        ("pa$$word$OUTER", "pa$$word$OUTER"),
    ],
)
def test_dotenv_values_refer_to_other_variables(read, value, token):
    Path(".env").write_text(f"EARLIER=earlier-token\nSAYSO_ADMIN_TOKEN={value}\nPROMPT='${{A}}'")
    assert read(OUTER="outer-token").server.admin_token.get_secret_value() == token


@pytest.mark.parametrize("value", ["${MY_TOKEN}", "$MY_TOKEN", "${MY_TOKEN:?missing}"])
def test_a_dotenv_reference_to_an_unset_variable_is_refused_by_name(read, value):
    Path(".env").write_text(f"SAYSO_ADMIN_TOKEN={value}")
    with pytest.raises(SettingsError, match=r"SAYSO_ADMIN_TOKEN refers to .*MY_TOKEN.* not set"):
        read()


@pytest.mark.parametrize("value", ["${MY_TOKEN}", "$MY_TOKEN", "$(<token.txt)", "{{admin_token}}"])
def test_a_reference_that_nothing_replaced_is_no_secret(read, value):
    with pytest.raises(SettingsError, match=r"server\.admin_token: it holds a variable's name"):
        read(SAYSO_ADMIN_TOKEN=value)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('data_dir = "$HOME/sayso"', "data_dir: .* a variable that was not replaced"),
        ('[shell]\nenv = { A = "${B:-c}" }', r"shell.env.A: \${B:-c} is not of the form"),
        ('[limits]\nretention = "6M"', "minutes or months"),
        ("[limits]\nmessages_per_minute = true", "give a number"),
        ("[limits]\ndaily_cost_per_user = true", "give a number"),
        ("[server]\nport = false", "give a number"),
        ("[channels.telegram]\noverhear = true", "give a number"),
        ('[channels.telegram]\nadmins = ["@ann"]', "'@ann' is not one person's id"),
        ('[channels.telegram]\nallow = ["1,2"]', "'1,2' is not one person's id"),
        ('[channels.telegram]\nallow = ["ann"]', "'ann' is not one person's id"),
        ('[[guard]]\ntool = "*"\naction = "deny"\nperson = "telegram:@ann"', "not one person's"),
    ],
)
def test_a_value_that_would_mean_something_else_is_refused(read, text, fault):
    with pytest.raises(SettingsError, match=fault):
        read(text, TELEGRAM_BOT_TOKEN="1:abc")


def test_a_password_in_an_address_for_commands_is_a_secret(read):
    assert "long-password" in read('shell.env.DB = "mysql://app:long-password@db/app"').secrets


def test_a_time_zone_in_dotenv_is_used(read, monkeypatch):
    monkeypatch.delenv("TZ", raising=False)
    Path(".env").write_text("TZ=America/Denver")
    assert read().timezone == "America/Denver"
    assert read('timezone = "Asia/Tokyo"').timezone == "Asia/Tokyo"
