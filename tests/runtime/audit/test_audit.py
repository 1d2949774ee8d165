"""The audit log: what enters it, what tampering shows, and its exports."""

import csv
import hashlib
import json

import pytest

from sayso.runtime.audit import chain, reports
from sayso.runtime.core.errors import Conflict, Invalid
from tests.fakes.model import API_KEY, Reply, call
from tests.support.api import eventually
from tests.support.team import audited, client
from tests.support.world import allow, mark

pytestmark = pytest.mark.both_databases


def verify(world, head=None):
    with world.transaction() as tx:
        return reports.verify(reports.entries(tx), head)


@pytest.fixture
def log(world, monkeypatch):
    """Seven entries, read three at a time. Gives their head."""
    monkeypatch.setattr(chain, "BATCH", 3)
    with world.transaction(write=True) as tx:
        for number in range(7):
            chain.append(tx, "default", "vote", "web:ada", {"n": number}, f"reason {number}")
    return verify(world)


@pytest.mark.parametrize(
    ("tampering", "told"),
    [
        ("UPDATE audit SET actor = 'web:bo' WHERE seq = 4", "Entry 4 has been edited"),
        ("UPDATE audit SET facts = 'nonsense' WHERE seq = 7", "Entry 7 has been edited"),
        ("UPDATE audit SET at = x'00' WHERE seq = 1", "Entry 1 has been edited"),
        ("UPDATE audit SET text = 'other' WHERE seq = 2", "text of entry 2 has been edited"),
        ("UPDATE audit SET text = NULL, salt = NULL WHERE seq = 5", "text of entry 5 is gone"),
        ("DELETE FROM audit WHERE seq = 4", "Entry 4 has been removed"),
        ("DELETE FROM audit WHERE seq = 1", "Entry 1 has been removed"),
    ],
)
def test_an_edited_or_removed_entry_is_found(world, log, tampering, told):
    world.rows(tampering.replace("x'00'", "0") if world.database_url else tampering)
    with pytest.raises(Conflict, match=told):
        verify(world)


def test_a_cut_or_rewritten_tail_is_found_with_an_earlier_head(world, log):
    assert verify(world, f" {log.upper()} ") == log
    world.rows("DELETE FROM audit WHERE seq > 5")
    assert verify(world).startswith("5:")
    with pytest.raises(Conflict, match="tail has been cut"):
        verify(world, log)
    with world.transaction(write=True) as tx:
        for _ in range(3):
            chain.append(tx, "default", "vote", "web:bo", {})
    with pytest.raises(Conflict, match="rewritten"):
        verify(world, log)
    with pytest.raises(Invalid, match="NUMBER:HASH"):
        verify(world, "7")


async def test_calls_and_changes_of_agents_and_policy_are_entered(world):
    api = await world.start()
    await world.start()
    await world.start(guard=[allow("shell")])
    assert [facts["settings"].get("guard") for _, facts in audited(world, "policy")] == [
        None,
        [{"tool": "shell", "action": "allow"}],
    ]
    await api.data("PUT", "/api/v1/agents/1", {"systemPrompt": "Be brief."})
    assert await api.code("PUT", "/api/v1/agents/1", {"model": "none"}) == 400
    assert audited(world, "agent_changed") == [
        ("web:admin", {"agent": 1, "fields": {"system_prompt": "Be brief."}})
    ]
    world.model.on("go", call("current_time"), call("nothing"), mark("m", f" # {API_KEY}"))
    await api.chat("go")
    assert [facts["tool"] for _, facts in audited(world, "execution")] == ["current_time", "shell"]
    assert [facts["tool"] for _, facts in audited(world, "refusal")] == ["nothing"]
    assert API_KEY not in str(world.rows("SELECT * FROM audit"))


async def test_an_act_whose_entry_cannot_be_written_does_not_happen(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    run = await api.chat("go")
    world.rows(
        "ALTER TABLE audit_queue ADD CHECK (false) NOT VALID"
        if world.database_url
        else "CREATE TRIGGER t BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'no'); END"
    )
    assert await api.decide(run) >= 500
    assert (await api.pending())[0]["votes"] == [] and world.marks("m") == 0


async def test_erasure_and_retention_take_the_text_and_leave_the_chain_whole(world):
    api = await world.start(guard=[allow("shell")])
    world.model.on("go", mark("private-name"), "done")
    await (await client(world, "ada")).chat("go")
    world.model.on("go", mark("kept"), "done")
    await api.chat("go")
    head = verify(world)
    await api.data("DELETE", "/api/v1/people/web:ada")
    stored = str(world.rows("SELECT * FROM audit"))
    assert "private-name" not in stored and "kept" in stored and verify(world, head)
    await world.start(limits={"retention": "100ms"})
    await eventually(lambda: not world.rows("SELECT 1 FROM audit WHERE text IS NOT NULL"))
    assert verify(world, head)


async def test_the_commands_verify_and_export_with_text_kept_as_text(world):
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    reason = '=HYPERLINK("http://127.0.0.1"),\n第二行'
    await api.decide(await api.chat("go"), "deny", reason=reason)
    await world.stop()
    assert (await world.command("audit", "export", "log.CSV"))[0] == 0
    with (world.folder / "log.CSV").open(encoding="utf-8-sig", newline="") as file:
        assert [r["text"] for r in csv.DictReader(file) if r["kind"] == "vote"] == [f"'{reason}"]
    _, output = await world.command("audit", "export")
    head = ""
    for e in map(json.loads, output.splitlines()):  # As the docs tell others to check it.
        compact = {"separators": (",", ":"), "ensure_ascii": False}
        facts = json.dumps(e["facts"], sort_keys=True, **compact)
        parts = [head, e["seq"], e["tenant"], e["at"], e["kind"], e["actor"], facts, e["seal"]]
        head = hashlib.sha256(json.dumps(parts, **compact).encode()).hexdigest()
        assert head == e["hash"] and (e["kind"] != "vote" or e["text"] == reason)
    world.rows("DELETE FROM audit WHERE seq = (SELECT max(seq) FROM audit)")
    status, output = await world.command("audit", "verify", "--head", f"{e['seq']}:{head}")
    assert status == 1 and "tail has been cut" in output


async def test_a_delegation_has_a_result_like_any_other_call(world):
    api = await world.start()
    tasks = [("delegate", {"agent": name, "task": "hi"}) for name in ("nobody", "assistant")]
    world.model.on("go", Reply(calls=tasks), "done")
    await api.chat("go")
    started = [facts["call"] for _, facts in audited(world, "execution")]
    ended = [(facts["call"], facts["ok"]) for _, facts in audited(world, "result")]
    assert ended == list(zip(started, (False, True), strict=True))


async def test_opening_the_local_network_is_a_change_of_policy(world):
    await world.start()
    await world.start(web={"search": "off", "allow_private": ["wiki.internal"]})
    settings = audited(world, "policy")[-1][1]["settings"]
    assert settings["web"] == {"allow_private": ["wiki.internal"]}
