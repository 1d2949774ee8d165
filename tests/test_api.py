"""Sayso inside another program, its examples, and channels from other packages."""

import asyncio
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from pydantic import SecretStr

import sayso
from sayso.channels.telegram.channel import TelegramChannel
from tests.fakes.model import API_KEY, Reply, call, texts
from tests.support.world import mark

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


async def python(*arguments, typed="", path=ROOT, **variables):
    variables |= {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "PYTHONPATH": str(path)}
    done = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, *arguments],
        input=typed,
        env=variables,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


async def test_the_package_is_cheap_to_import_and_has_every_public_name():
    loaded = (await python("-c", "import sys, sayso; print(*sys.modules)")).split()

    assert not {"asyncio", "pydantic", "aiohttp", "sayso.api"} & set(loaded)
    assert [getattr(sayso, name).__name__ for name in sayso.__all__] == sayso.__all__


async def test_the_example_streams_an_answer(world):
    world.model.on("Hello", "Good morning to you.")
    world.configure()

    assert await python(EXAMPLES / "chat.py", "Hello") == "Good morning to you.\n"


async def test_the_example_runs_its_own_tool_once_that_is_approved(world):
    world.model.on("Refund", call("refund", order=1042), "It is refunded.")
    model = {"OPENAI_BASE_URL": world.model.settings["base_url"], "OPENAI_API_KEY": API_KEY}

    # The token would stop the start if it were read, for want of its app token.
    shown = await python(EXAMPLES / "approve.py", "Refund", typed="y", SLACK_BOT_TOKEN="x", **model)

    assert (
        shown == "refund({'order': 1042})? [y/n] Refunding order 1042 for pat.\nIt is refunded.\n"
    )


async def test_the_example_channel_is_installed_and_passes_the_contract(world):
    package, site = EXAMPLES / "pigeon", world.folder / "site"
    build = f"import os, hatchling.build as b; os.chdir({str(package)!r}); "
    await python("-c", build + f"b.build_wheel({str(world.folder)!r})")
    [wheel] = world.folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)

    report = await python(
        *("-m", "pytest", package, "-q", "-p", "no:cacheprovider", f"--basetemp={world.data}"),
        path=f"{site}{os.pathsep}{ROOT}",
    )

    assert "passed" in report and "skipped" not in report


async def test_an_approval_outlives_the_program_and_follows_the_rules(world):
    world.model.on("deploy", mark("deployed"), "Deployed.")
    rule = {"tool": "shell", "action": "ask", "approvers": ["web:ann", "web:bo"], "quorum": 2}
    world.configure(guard=[rule])
    async with sayso.start(world.config) as gateway:
        run = await gateway.send("deploy", user="pat", message_id="m1")
        before = [event async for event in gateway.events(run.id)]
        assert (gateway.url, before[-1].type) == (None, "paused")
    with pytest.raises(sayso.Refused, match="has stopped"):
        await gateway.approvals()

    async with sayso.start(world.config, http=True) as gateway:
        assert (await gateway.send("deploy", user="pat", message_id="m1")).id == run.id
        [asked] = await gateway.approvals()
        assert (asked.run_id, asked.tool, asked.asked_by) == (run.id, "shell", "web:pat")
        with pytest.raises(sayso.Refused):
            await gateway.decide(asked.id, "approve", by="pat")
        await gateway.decide(asked.id, "approve", by="ann")
        assert (await gateway.wait(run.id)).approval_id == asked.id
        await gateway.decide(asked.id, "approve", by="bo")
        after = [event async for event in gateway.events(run.id, after=before[-1].id)]
        assert gateway.url == world.api.url and await world.api.is_ready()

    assert "approval_required" not in [event.type for event in after[1:]]
    assert (after[-1].data["content"], world.marks("deployed")) == ("Deployed.", 1)


async def test_a_conversation_is_one_users_and_a_run_can_be_cancelled(world):
    world.model.on("slow", Reply("never", before=asyncio.Event()))
    world.configure()
    async with sayso.start(world.config) as gateway:
        for user, text in (("pat", "one"), ("sam", "two"), ("pat", "three")):
            await gateway.wait((await gateway.send(text, conversation="c", user=user)).id)
        slow = await gateway.send("slow", conversation="c")
        behind = await gateway.send("behind it", conversation="c")
        await world.model.asked("slow")

        assert (await gateway.cancel(behind.id)).status == "CANCELLED"
        assert (await gateway.cancel(slow.id)).status == "CANCELLED"
        for refused in (
            gateway.send("hi", user="admin"),
            gateway.send(" "),
            gateway.send("hi", agent="nobody"),
            gateway.wait("no-such-run"),
            gateway.decide("any", "yes"),
        ):
            with pytest.raises(sayso.Refused):
                await refused

    said = "".join(texts(world.model.about("three")[-1], "user"))
    assert "one" in said and "two" not in said


@sayso.tool
def shell(command: str) -> None:
    """Takes a name that is not free."""


@pytest.mark.parametrize(
    ("tool", "told"), [(shell, "Two tools are named shell"), (mark, "mark .*put @sayso.tool on it")]
)
async def test_a_faulty_tool_stops_the_start(world, tool, told):
    world.configure()

    with pytest.raises(sayso.CannotStart, match=told):
        async with sayso.start(world.config, tools=[tool]):
            pass


class Renamed(TelegramChannel):
    class Options(sayso.ChannelOptions):
        server: str
        keys: dict[str, SecretStr]

    def __init__(self, name, options):
        super().__init__(
            name, token=options.keys["bot"].get_secret_value(), api_base=options.server
        )


async def test_a_channel_given_in_code_has_its_own_settings_and_its_secrets_masked(world):
    im = await world.platform("telegram")
    own = {"server": im.url, "keys": {"bot": im.settings["token"]}}
    world.model.on("leak", f"It is {im.settings['token']}.")
    world.configure(channels={"own": {"type": "Renamed", "admins": [im.admin], **own}})

    async with sayso.start(world.config, channels={"renamed": Renamed}):
        await im.say(im.admin, "leak")
        await im.wait_for(lambda post: post.text == "It is [secret].")


PLUGIN = """
import sayso
class Unfinished(sayso.Channel):
    class Options(sayso.ChannelOptions):
        port: int
    def __init__(self, name, options): ...
"""


@pytest.mark.parametrize(
    ("table", "told"),
    [
        (
            {"type": "irc"},
            "x: there is no type 'irc'.*telegram, slack, discord, matrix, gone, half, odd",
        ),
        ({"type": "gone"}, "x: the type gone is installed, but absent:X does not load: ModuleNot"),
        ({"type": "odd"}, "x: the type odd must be a sayso.Channel"),
        ({"type": "half"}, "channels.x.port: it is missing"),
        ({"type": "half", "port": "many"}, "channels.x.port: .*integer"),
        ({"type": "half", "token": "t"}, "channels.x.token: unknown key.*admins.*port"),
        ({"type": "half", "port": 1}, "channels.x: the type half is broken: .*abstract.*listen"),
    ],
)
async def test_an_unknown_or_broken_type_is_explained(world, monkeypatch, table, told):
    (info := world.folder / "halves-1.dist-info").mkdir()
    points = "gone = absent:X\nodd = os:getcwd\nhalf = halves:Unfinished"
    (info / "entry_points.txt").write_text(f"[sayso.channels]\n{points}")
    (world.folder / "halves.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(world.folder)
    world.configure(channels={"x": table})

    with pytest.raises((sayso.SettingsError, sayso.CannotStart), match=told):
        async with sayso.start(world.config):
            pass


SHOP_TOOLS = '''
import logging
import sayso

AT_IMPORT = sayso.secret("SHOP_KEY")

@sayso.tool(read_only=True)
def keys() -> str:
    """Show the keys."""
    text = f"{AT_IMPORT} and {sayso.secret('LATE_KEY')}"
    logging.getLogger("shop").warning("Using %s", text, exc_info=ValueError(text))
    return text
'''


async def test_a_tools_secrets_come_from_dotenv_and_are_masked(world, caplog):
    (world.folder / ".env").write_text("SHOP_KEY=shop-key-value\nLATE_KEY=late-key-value")
    (world.folder / "shop.py").write_text(SHOP_TOOLS)
    world.model.on("keys", call("keys"), "Shown.")
    world.configure(python_tools=["shop.py"])
    async with sayso.start(world.config) as gateway:
        await gateway.wait((await gateway.send("keys")).id)
        assert sayso.secret("SHOP_KEY") == "shop-key-value"
        with pytest.raises(sayso.SettingsError, match="OTHER_KEY is not set"):
            sayso.secret("OTHER_KEY")

    assert "[secret] and [secret]" in str(world.model.requests[-1])
    assert "Using [secret] and [secret]" in caplog.text and "ValueError: [secret]" in caplog.text
    assert "key-value" not in f"{caplog.text} {world.model.requests}"
