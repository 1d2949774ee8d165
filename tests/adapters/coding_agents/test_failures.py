"""A coding agent that is missing, crashes, hangs or writes nonsense."""

import json

import pytest

from sayso.wiring import shell
from tests.fakes.inference import KEY
from tests.support.api import ADMIN_TOKEN
from tests.support.coding import NoWalls, unasked

DEEP = '{"jsonrpc": "2.0", "params": ' + "[" * 300 + "]" * 300 + "}"


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (("Crash", {}), "(exit status 3). Its last output was: “Out of luck”"),
        (("Write", {"line": f"Hi {ADMIN_TOKEN}"}), "not the Agent Client Protocol: “Hi [secret]”"),
        (("Write", {"line": DEEP}), "not the Agent Client Protocol"),
        (("Write", {"line": '{"jsonrpc": "2.0", "id": 2, "error": 7}'}), "not the Agent Client"),
        (("Stop", {"reason": "boredom"}), "It reported an error"),
        (401, "Its model answered 401: “Scripted error with ***"),
    ],
    ids=["crash", "text", "deep JSON", "bad JSON-RPC", "its own error", "its model's error"],
)
async def test_the_run_ends_with_the_cause_and_the_work_stays(inference, start, mishap, cause):
    coder = await start()
    inference.script(unasked("echo half > work.txt"), mishap)
    run = await coder.say("Cook.")
    assert run["status"] == "FAILED" and cause in run["error"] and KEY not in str(run)
    assert (await coder.diff(run))["files"] == ["work.txt"]


def answering(*results, then="sleep 300"):
    """A program that gives these answers to Sayso's first requests."""
    answers = (json.dumps({"jsonrpc": "2.0", "id": n, "result": r}) for n, r in enumerate(results))
    return ["sh", "-c", "".join(f"read _; echo '{answer}'; " for answer in answers) + then]


OPENS = {"protocolVersion": 1}, {"sessionId": "one"}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"command": "no-such-agent"}, "The program no-such-agent was not found."),
        ({"command": ["sh", "-c", "echo No licence >&2; exit 9"]}, "“No licence”"),
        ({"command": ["yes"]}, "not the Agent Client Protocol: “y”"),
        ({"command": ["head", "-c", "20000000", "/dev/zero"]}, "a line of over 16 MB"),
        ({"command": answering(), "silence": "200ms"}, "It did not start in 0.2 s."),
        ({"command": answering(*OPENS), "silence": "1s"}, "It was silent for 1 s"),
        (
            {"command": answering(*OPENS), "timeout": "500ms"},
            "0.5 s ([coding_agents.coder] timeout)",
        ),
        ({"command": answering({"protocolVersion": 7})}, "It needs version 7 of the protocol."),
        ({"command": answering(OPENS[0], {})}, "does not follow the Agent Client Protocol"),
    ],
)
async def test_a_program_that_does_not_work_is_named(start, table, cause):
    run = await (await start(table=table)).say("Cook.")
    assert run["status"] == "FAILED" and cause in run["error"] and "coder" in run["error"]


async def test_an_update_of_an_unknown_kind_is_ignored(inference, start, caplog):
    update = {"sessionId": "any", "update": {"sessionUpdate": "weather"}}
    line = json.dumps({"jsonrpc": "2.0", "method": "session/update", "params": update})
    inference.script(
        ("Write", {"line": line}), ("Say", {"text": "Half"}), ("Stop", {"reason": "max_tokens"})
    )
    run = await (await start()).say("Cook.")
    assert (run["content"], run["finishReason"]) == ("Half", "ERROR_FALLBACK")
    assert "limit of tokens" in str(run) and "Traceback" not in caplog.text


async def test_it_never_runs_without_bubblewrap(inference, start, monkeypatch, caplog):
    monkeypatch.setattr(
        shell, "working_back_end", lambda: type("Weak", (NoWalls,), {"can_mount": False})
    )
    run = await (await start()).say("Cook.")
    assert "It needs the bubblewrap sandbox" in run["error"] and inference.requests == []
    assert "coding_agents.coder cannot start" in caplog.text


async def test_an_endless_answer_is_cut_off(inference, start):
    inference.script(("Say", {"text": "word " * 300}), ("Hang", {}))
    run = await (await start(limits={"max_message_characters": 1000})).say("Talk.")
    assert len(run["content"]) == 1000 and "over 1,000 characters" in str(run)
