"""Stored secrets are encrypted under a key that is in neither the database nor a backup."""

import contextlib
import sqlite3
import stat

import pytest

from sayso import config, datadir
from sayso.adapters.store import database
from sayso.datadir import CannotStart
from sayso.runtime.core.values import Person
from sayso.runtime.schedules import operations
from tests.support.api import at, eventually
from tests.support.stored import SCHEDULES, attached, deliver, holders, released_database
from tests.support.team import says
from tests.support.world import mark

both = pytest.mark.both_databases
TOKEN = "downstream-7f3a91c2"
OPERATOR_JSON = '{"channel": "web", "user": "admin", "name": "admin", "role": "admin"}'


async def store_secrets(world):
    """Gives a webhook whose secret waits in the outbox, and a run that waits with a token."""
    api = await world.start()
    hook = await api.data("POST", SCHEDULES, {"prompt": "triage", "webhook": True})

    def send(work):
        schedule = work.tx.schedules.get(id=hook["scheduleId"])
        operations.send_secret(work, schedule, Person("telegram", "100001", "User 1"))

    await world.engine.write(send)
    world.model.on("go", mark("m"), "done")
    headers = {"X-Downstream-Token": TOKEN}
    return hook, await api.data("POST", at("new", "chat"), {"content": "go"}, headers=headers)


@both
async def test_no_file_and_no_listing_holds_a_secret_in_clear(world):
    hook, _ = await store_secrets(world)
    assert [post["text"] for post in await world.api.data("GET", "/api/v1/outbox")] == ["[secret]"]
    assert (await world.command("backup", "copy.db"))[0] == 0
    key = (world.data / "secret_key").read_text()
    found = [holders(world.folder, secret) for secret in (hook["secret"], TOKEN, key)]
    assert found == [[], [], ["data/secret_key"]]
    im = await world.platform("telegram")
    assert (await deliver(await world.start(), hook))["code"] == 200
    await im.wait_for(says(hook["secret"]))


@both
async def test_a_restore_without_the_key_lists_what_must_be_renewed(world):
    hook, run = await store_secrets(world)
    await world.command("backup", "copy.db")
    await world.stop()
    world.wipe()
    status, output = await world.command("restore", "copy.db")
    assert status == 0 and f"webhook {hook['scheduleId']}" in output and run["runId"] in output
    api, path = await world.start(), f"{SCHEDULES}/{hook['scheduleId']}"
    assert (await deliver(api, hook))["code"] == 401
    assert "Renew" in (await api.data("GET", path))["problem"]
    renewed = await api.data("POST", f"{path}/secret")
    assert (renewed["problem"], (await deliver(api, renewed))["code"]) == (None, 200)
    await api.decide(run)
    await api.reaches(run, "COMPLETED")


@both
async def test_another_key_stops_the_start_until_the_secrets_are_given_up(world):
    hook, _ = await store_secrets(world)
    await world.stop()
    right = (key := world.data / "secret_key").read_text()
    key.unlink()
    with pytest.raises(CannotStart, match="does not decrypt the secrets"):
        await world.start()
    key.write_text(f"{right}\n")
    assert (await deliver(await world.start(), hook))["code"] == 200
    await world.stop()
    key.unlink()
    status, output = await world.command("reset-key")
    assert status == 0 and hook["scheduleId"] in output
    await world.start()


@pytest.mark.database("postgres")
async def test_a_node_with_another_key_is_refused(world):
    await world.start()
    world.write_settings(world.folder / "other.toml", 0, data_dir="elsewhere")
    status, output = await world.command("serve", "--config", "other.toml")
    assert status == 1 and f":{world.port} uses" in output and "Traceback" not in output


@both
async def test_the_upgrade_leaves_no_clear_copy(world):
    released_database(world)
    secret = "whsec_" + "QUJD" * 8
    with contextlib.closing(sqlite3.connect(world.data / "sayso.db")) as file, file:
        file.execute("UPDATE runs SET downstream_token = ? WHERE content = 'waiting'", (TOKEN,))
        file.execute(
            "INSERT INTO schedules (id, tenant, creator, creator_id, prompt, outside, links, "
            "timing, secret, agent_id, session_id, folder, status, told_at, created_at) VALUES "
            "('hook', 'default', ?, 'web:admin', 'x', 0, '[]', ?, ?, 1, '', 'f', 'active', 0, 0)",
            (OPERATOR_JSON, '{"zone": "UTC"}', secret),
        )
        file.execute(
            "INSERT INTO outbox (tenant, slot, lane, address, text, buttons, lasting, shown, "
            "status, created_at) VALUES ('default', 's', 'x/1/', ?, ?, '[]', 0, '[]', 'dead', 0)",
            ('{"channel": "x", "chat": "1"}', f"Its secret:\n\n`{secret}`"),
        )
    (world.data / "backups").mkdir()
    database.backup(world.data / "sayso.db", world.data / "backups/sayso-0005-20260101-000000.db")
    (world.data / "mcp").mkdir()
    with contextlib.closing(sqlite3.connect(world.data / "mcp/oauth.sqlite3")) as file, file:
        file.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB, expires_at REAL)")
        file.execute("INSERT INTO entries VALUES ('k', ?, 1e12)", (TOKEN,))
    world.configure()
    if world.database_url:
        assert (await world.command("move"))[0] == 0
    api = await world.start()
    assert holders(world.data, secret) == holders(world.data, TOKEN) == []
    assert secret not in str(
        world.rows("SELECT secret FROM schedules UNION SELECT text FROM outbox")
    )
    assert {database.revision(path) for path in world.data.glob("backups/*.db")} == {"0005"}
    hook = {"secret": secret, "webhookPath": "/api/v1/hooks/hook"}
    assert (await deliver(api, hook))["code"] == 200
    with contextlib.closing(sqlite3.connect(world.data / "mcp/oauth.sqlite3")) as file:
        [[stored]] = file.execute("SELECT value FROM entries")
    assert datadir.cipher(config.load(world.config, {})).decrypt(stored) == TOKEN


@pytest.mark.database("sqlite")
async def test_what_sayso_keeps_is_private_also_in_a_folder_that_existed(world):
    (world.data / "workspaces").mkdir(parents=True)
    (project := world.folder / "project").mkdir()
    for folder in (world.data, world.data / "workspaces", project):
        folder.chmod(0o755)
    api = await world.start(workspaces={"project": {"path": str(project)}})
    await api.chat("one", attachments=attached("a.txt", b"private"))
    await api.chat("two", attachments=attached("a.txt", b"shared"), workspace="project")
    await eventually(lambda: holders(project, "shared"))
    assert [path for path in world.data.rglob("*") if path.stat().st_mode & 0o077] == []
    assert {stat.S_IMODE(path.stat().st_mode) for path in (world.data, project)} == {0o755}
