"""`sayso init`, with its answers piped in."""

import json
import stat
import tomllib
from pathlib import Path

import pytest

from sayso import config
from sayso.cli.setup import projects, validators
from tests.fakes import discord, slack, telegram
from tests.fakes.model import API_KEY, Reply, call

MANIFEST = Path(__file__).parents[2] / "config" / "slack-manifest.yaml"


@pytest.fixture(autouse=True)
def able_model(world):
    world.model.on("Call the tool ping now.", call("ping"))


async def init(world, *lines, options=(), **variables):
    for name, channel in world.channels.items():
        options = [*options, "--api-base", f"{name}={channel['api_base']}"]
    typed = "".join(f"{line}\n" for line in lines)
    return await world.command("init", *options, typed=typed, variables=variables)


def model(world):
    return ["server", world.model.url, "fake", "", API_KEY]


def loaded(world):
    return config.load(world.config, {})


async def test_wrong_answers_are_explained_and_asked_for_again(world):
    for kind in ("telegram", "slack", "discord"):
        await world.platform(kind)
    status, output = await init(
        world,
        *("9", "4", "localhost", world.model.url, "", "fake", "16k", "sk-wrong", API_KEY),
        *("irc", "Telegram, slack and discord"),
        *("with a space", "nonsense", telegram.TOKEN),
        *(slack.BOT_TOKEN, slack.BOT_TOKEN, slack.APP_TOKEN),
        *("wrong", discord.TOKEN),
    )
    assert status == 0, output
    for words in ("the API key", "Telegram refused", "refused the app token", "Discord refused"):
        assert words in output
    assert MANIFEST.read_text() in output
    assert f"client_id={discord.FakeDiscord.bot}" in output and "=309237746688" in output
    secrets = {API_KEY, telegram.TOKEN, slack.BOT_TOKEN, slack.APP_TOKEN, discord.TOKEN}
    assert set(loaded(world).secrets) == secrets
    assert loaded(world).models["default"].context_tokens == 16_000
    assert not any(secret in output + world.config.read_text() for secret in secrets)
    assert stat.S_IMODE(Path(".env").stat().st_mode) == 0o600 and not Path(".env.draft").exists()
    pointed_to = world.config.read_text().splitlines()[0].removeprefix("#:schema ")
    assert "models" in json.loads(Path(pointed_to).read_text())["properties"]
    assert not any(call.method == "getUpdates" for call in world.platforms[0].calls)


async def test_stopping_midway_changes_nothing_and_loses_nothing(world):
    await world.platform("slack")
    world.config.write_text("# mine\n")
    status, output = await init(world, "replace", *model(world), "slack", slack.BOT_TOKEN)
    assert status == 1 and ".env.draft" in output
    assert world.config.read_text() == "# mine\n" and not Path(".env").exists()
    assert stat.S_IMODE(Path(".env.draft").stat().st_mode) == 0o600

    status, output = await init(world, "replace", *[""] * 7, slack.APP_TOKEN)
    assert status == 0 and slack.BOT_TOKEN in loaded(world).secrets, output
    assert slack.BOT_TOKEN not in output and Path("sayso.toml.old").read_text() == "# mine\n"


async def test_nothing_is_replaced_unasked(world):
    earlier = "\ufeff# Mine\r\nOTHER='a b'\r\nexport MODEL_API_KEY=sk-earlier"
    Path(".env").write_bytes(earlier.encode())
    assert (await init(world, *model(world), "", "n"))[0] == 1
    assert Path(".env").read_bytes() == earlier.encode() and not world.config.exists()
    assert (await init(world, *[""] * 6, "y"))[0] == 0
    assert Path(".env").read_text() == f"# Mine\nOTHER='a b'\nMODEL_API_KEY={API_KEY}\n"

    written = world.config.read_text()
    assert (await init(world, ""))[0] == 1
    status, output = await init(world, options=["--yes"])
    assert status == 1 and "--force" in output and world.config.read_text() == written


async def test_a_platform_is_added_to_settings_that_exist(world):
    im = await world.platform("telegram")
    im.webhook = True
    world.config.write_text(mine := 'data_dir = "mine"  # Kept.\n')
    status, output = await init(world, "add", "telegram", telegram.TOKEN, "", "keep")
    assert status == 0 and output.count("deleteWebhook") == 2, output
    assert world.config.read_text().startswith(mine) and loaded(world).secrets == [telegram.TOKEN]


async def test_a_model_can_be_changed_and_a_platform_skipped(world):
    await world.platform("discord")
    world.model.intercept = lambda r: Reply("unknown", status=404) if r["model"] == "fak" else None
    world.model.listed = ["fak"]
    first = ["server", world.model.url, "", "", API_KEY]
    status, output = await init(world, *first, "change", "", "", "fake", "", "", "d", "wrong", "")
    assert status == 0 and "Discord is left out" in output, output
    assert loaded(world).models["default"].name == "fake" and not loaded(world).channels


async def test_a_hosted_provider_takes_its_own_variable(world):
    options = ["--no-check", "--base-url", world.model.url]
    assert (await init(world, "2", "", "sk-ant-12345678", "", options=options))[0] == 0
    assert "ANTHROPIC_API_KEY=sk-ant-12345678" in Path(".env").read_text()
    assert loaded(world).models["default"].name.startswith("claude")
    options = ["--no-check", "--force"]
    assert (await init(world, "dash", "sing", "", "sk-87654321", "", options=options))[0] == 0
    assert "dashscope-intl" in loaded(world).models["default"].address


async def test_it_runs_without_questions(world):
    await world.platform("telegram")
    options = ["--yes", "--model", "fake"]
    variables = {"OPENAI_BASE_URL": world.model.url, "OPENAI_API_KEY": API_KEY}
    status, output = await init(world, options=[*options, "--channels", "telegram"], **variables)
    assert status == 2 and "TELEGRAM_BOT_TOKEN" in output
    variables["TELEGRAM_BOT_TOKEN"] = odd = "1:o'dd#\\${x}"
    status, output = await init(world, options=options, **variables)
    assert status == 1 and "--no-check" in output and not world.config.exists()
    assert (await init(world, options=[*options, "--no-check"], **variables))[0] == 0
    assert set(loaded(world).secrets) == {API_KEY, odd}


@pytest.mark.parametrize("pasted", ["abc", "“abc”", "KEY=abc", 'export KEY="abc"'])
def test_a_token_is_taken_as_it_is_pasted(pasted):
    assert validators.secret("KEY", needed=True)(pasted) == "abc"


async def test_the_first_agent_works_on_a_copy_of_the_project_until_an_admin_says_otherwise(world):
    (project := world.folder / "My Shop").mkdir()
    (project / "package-lock.json").touch()
    status, output = await init(world, *model(world), "", "nowhere", "My\\ Shop", "")
    assert status == 0 and "There is no folder 'nowhere'" in output, output
    shop = loaded(world).workspaces["my-shop"]
    assert (shop.path, shop.mode, shop.setup) == (project, "copy", "npm ci")

    api = await world.start(workspaces=tomllib.loads(world.config.read_text())["workspaces"])
    await api.chat("hi")
    assert world.rows("SELECT workspace FROM sessions") == [("my-shop",)]
    await api.data("PUT", "/api/v1/agents/1", {"workspace": None})
    await world.start()
    assert (await api.data("GET", "/api/v1/agents/1"))["workspace"] is None


async def test_a_project_is_added_to_settings_that_exist(world):
    (world.folder / "shop").mkdir()
    world.config.write_text('[workspaces.shop]\npath = "shop"\nfirst_agent = true\n')
    options = ["--workspace", "shop", "--setup", "./prepare"]
    status, output = await init(world, "add", "none", options=options)
    added = loaded(world).workspaces["shop-2"]
    assert status == 0 and (added.setup, added.first_agent) == ("./prepare", False), output


def test_a_toolchain_holds_its_program_and_never_the_home_folder(tmp_path, monkeypatch):
    for name in (".local/bin/uv", "node/lib/npm.js", "node/bin/node"):
        (program := tmp_path / name).parent.mkdir(parents=True)
        program.touch(mode=0o755)
    (tmp_path / "node/bin/npm").symlink_to("../lib/npm.js")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/.local/bin:{tmp_path}/node/bin:/bin")
    found = [projects.toolchain_for(name) for name in ("uv", "npm", "sh")]
    assert found == [tmp_path / ".local/bin", tmp_path / "node", None]
