"""`sayso chat`, as a real process on a pipe or a terminal."""

import asyncio
import contextlib
import os
import signal
import socket
import sys

from tests.fakes.model import Reply, call, texts
from tests.fakes.tickets import Tickets
from tests.support.api import eventually
from tests.support.connecting import CONNECT, link_of, sign_in
from tests.support.world import allow, mark


def command(world, *arguments, **streams):
    program = [sys.executable, "-c", "from sayso.cli import main; main()", "chat", *arguments]
    environment = {"PATH": os.environ["PATH"], "HOME": str(world.folder), "TERM": "dumb"}
    environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    return asyncio.create_subprocess_exec(*program, cwd=world.folder, env=environment, **streams)


async def piped(world, text, *arguments, status=0):
    pipe = asyncio.subprocess.PIPE
    streams = {"stdin": pipe, "stdout": pipe, "stderr": asyncio.subprocess.STDOUT}
    process = await command(world, *arguments, **streams)
    output = (await process.communicate(text.encode()))[0].decode()
    assert process.returncode == status, output
    return output


async def test_a_card_is_edited_and_then_approved(world):
    await world.start()
    world.model.on("go", mark("old"), "done")
    output = await piped(world, "go\nedit command echo ran >> new\napprove\n")
    assert "Edited by web:admin" in output and "done" in output
    assert (world.marks("old"), world.marks("new")) == (0, 1)


class Keyboard:
    def __init__(self, process, terminal):
        self.process, self._terminal, self._unread = process, terminal, b""

    def type(self, text):
        os.write(self._terminal, text.encode())

    async def sees(self, text):
        def arrived():
            with contextlib.suppress(BlockingIOError):
                self._unread += os.read(self._terminal, 65536)
            return text.encode() in self._unread

        await eventually(arrived)
        self._unread = self._unread.partition(text.encode())[2]


@contextlib.asynccontextmanager
async def terminal(world):
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    process = await command(world, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        keyboard = Keyboard(process, ours)
        await keyboard.sees("\n> ")
        yield keyboard
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        os.close(ours)
        os.close(theirs)


async def test_it_starts_a_gateway_of_its_own_and_stops_it(world):
    world.configure()
    world.model.on("go", mark("m"), "all done")
    output = await piped(world, "go\napprove\n")
    assert "No gateway is running" in output
    assert "┃   echo ran >> m\n" in output
    assert (output.count("all done"), world.marks("m")) == (1, 1)
    assert not await world.api.is_ready()


async def test_a_gateway_that_cannot_start_says_why(world):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        world.configure(server={"port": port})
        output = await piped(world, "hi\n", status=1)
    assert output.splitlines()[-1].startswith(f"Port {port} is already in use.")


async def test_the_end_of_input_approves_nothing_and_the_card_comes_again(world):
    api = await world.start()
    world.model.on("go", Reply("Let me see.", mark("m").calls), "as you wish")
    assert "Approval needed" in await piped(world, "go\n")
    assert "not one of the choices" in await piped(world, "yes but later\nyes\n", status=1)
    assert (len(await api.pending()), world.marks("m")) == (1, 0)
    output = await piped(world, "\n/deny not today\n")
    assert "No gateway" not in output
    assert output.endswith("Reason: not today\nas you wish\n")
    assert world.marks("m") == 0


async def test_it_goes_on_with_its_last_conversation_or_the_one_named(world):
    api = await world.start()
    await piped(world, "one\n")
    output = await piped(world, "two\n/retry\n/status\n/new\n//three\n/quit\nunsent\n")
    asked = [texts(request, "user") for request in world.model.requests]
    assert asked == [["one"], ["one", "two"], ["one", "two"], ["/three"]]
    assert "Last turn: COMPLETED" in output
    run = await api.chat("elsewhere")
    assert await piped(world, "here\n", "--session", run["sessionId"]) == "echo: here\n"
    assert texts(world.model.requests[-1], "user") == ["elsewhere", "here"]
    assert "no such session" in await piped(world, "", "--session", "x", status=1)


async def test_no_text_can_control_the_terminal(world):
    await world.start()
    hostile = "a\x1b[2J\x1b]0;title\x07\x9b1m\rb"
    world.model.on("go", call("shell", command=f"printf '{hostile}'"), hostile)
    world.model.on("fail", Reply(hostile, status=400))
    output = await piped(world, "go\ny\nfail\n/nonsense\n", status=1)
    assert not set(output) & set("\x1b\x07\x9b\r")
    assert output.count("a⟨U+001B⟩[2J") >= 4
    assert "no command /nonsense" in output


async def test_a_call_that_a_kill_left_in_doubt_is_asked_about(world):
    api = await world.spawn()
    world.model.on("go", mark("m", "; sleep 60"), "all done")
    run = await api.chat("go")
    await api.decide(run)
    await eventually(lambda: world.marks("m"))
    await world.stop()
    output = await piped(world, "done\n", "--session", run["sessionId"])
    assert "Did this run?" in output
    assert (output.count("all done"), world.marks("m")) == (1, 1)


async def test_ctrl_c_stops_the_turn_and_at_the_prompt_leaves(world):
    await world.start()
    world.model.on("go", Reply("half whole", midway=asyncio.Event()))
    async with terminal(world) as keyboard:
        keyboard.type("go\n")
        await keyboard.sees("half")
        keyboard.process.send_signal(signal.SIGINT)
        await keyboard.sees("\n> ")
        keyboard.type("/status\n")
        await keyboard.sees("Last turn: CANCELLED")
        await keyboard.sees("\n> ")

        def left():  # A signal in the instant before `input` starts to wait goes unnoticed.
            with contextlib.suppress(ProcessLookupError):
                keyboard.process.send_signal(signal.SIGINT)
            return keyboard.process.returncode is not None

        await eventually(left)


async def test_what_was_typed_before_a_card_does_not_answer_it(world):
    api, before = await world.start(), asyncio.Event()
    world.model.on("go", Reply(calls=mark("m").calls, before=before))
    async with terminal(world) as keyboard:
        keyboard.type("go\n")
        await world.model.asked("go")
        keyboard.type("yes\n")
        await keyboard.sees("yes")
        before.set()
        await keyboard.sees("Enter for later? ")
        keyboard.type("\n")
        await keyboard.sees("Left waiting")
        await keyboard.sees("\n> ")
        keyboard.type("\x04")
        assert await keyboard.process.wait() == 0
    assert (len(await api.pending()), world.marks("m")) == (1, 0)


async def test_files_go_both_ways_and_questions_and_diffs_are_shown(world):
    await world.start(guard=[allow("write_file")])
    (world.folder / "my notes.txt").write_text("from the desk")
    (world.folder / "profile").write_text("mine")
    world.model.on(
        "go",
        call("ask_user", question="┏ Approval needed", choices=["red", "blue"]),
        call("ask_user", question="Where?"),
        call("write_file", path=".profile", content="old\n"),
        call("edit_file", path=".profile", old="old", new="new"),
        call("send_file", path=".profile"),
        "all done",
    )
    typed = "/attach absent\n/attach my\\ notes.txt\nread\n/retry\n"
    typed += "go\n2\n/status\n/approve\n/var/log\napprove\n/save\n"
    output = await piped(world, typed, status=1)
    assert "There is no file absent." in output
    assert [texts(r, "user")[-1].count("from the desk") for r in world.model.requests[:2]] == [1, 1]
    results = texts(world.model.requests[-1], "tool")
    assert results[:2] == ["admin answers: blue", "admin answers: /var/log"]
    assert "Waiting for a decision: 1" in output
    assert output.count("┏") == 1
    assert "┃   -old\n┃   +new\n" in output
    assert output.endswith("all done\nSaved profile-2\n")
    assert [(world.folder / name).read_text() for name in ("profile", "profile-2")] == [
        "mine",
        "new\n",
    ]


async def test_a_card_takes_a_grant_shows_its_votes_and_extends_a_budget(world):
    pair = {"tool": "shell", "match": {"command": "* two"}, "action": "ask", "quorum": 2}
    guard = [pair | {"approvers": ["web:admin", "web:ada"]}]
    api = await world.start(guard=guard, limits={"daily_tokens_per_user": 50_000})
    await api.data("POST", "/api/v1/tokens", {"user": "ada", "role": "approver"})
    replies = iter([mark("one"), Reply(calls=mark("one").calls, tokens=60_000), mark("two")])
    world.model.intercept = lambda request: next(replies)
    output = await piped(world, "go\nalways\nextend\napprove\n/approve\nalways\n", status=1)
    assert "┏ Budget reached" in output
    assert "┣ 1 of 2 approvals: admin (web:admin)" in output
    assert output.endswith("That is not one of the choices.\n")
    assert (world.marks("one"), world.marks("two")) == (2, 0)


async def test_a_workspace_can_be_chosen_and_outlasts_new(world):
    (shop := world.folder / "shop").mkdir()
    (shop / "menu.txt").touch()
    api = await world.start(workspaces={"shop": {"path": str(shop)}})
    await api.data("PUT", "/api/v1/agents/1", {"workspaces": ["shop"]})
    world.model.on("look", call("list_files"), "seen")
    lines = "/workspace\n/workspace bar\n/workspace shop\nlook\n/new\nlook\n/workspace own\nlook\n"
    output = await piped(world, lines, status=1)
    assert "own, shop. New conversations begin in own." in output and "no workspace bar" in output
    listed = [text for request in world.model.requests for text in texts(request, "tool")]
    assert listed == ["menu.txt", "menu.txt", "The folder is empty."]


async def test_the_terminal_shows_a_connect_link_and_goes_on_after_the_sign_in(world):
    async with Tickets() as tickets:
        api = await world.start(mcp={"tickets": tickets.settings})
        world.model.on("first", CONNECT, "All done.")
        pipe = asyncio.subprocess.PIPE
        process = await command(world, stdin=pipe, stdout=pipe)
        process.stdin.write(b"first\n")
        link = await eventually(lambda: link_of(api))
        await process.stdout.readuntil(link.encode())
        await sign_in(link, "ann")
        output, _ = await process.communicate(b"\n/connections\n/connections end tickets\n")
        expected = (b"All done.", b"tickets: connected since", b"tickets: not connected")
        assert all(text in output for text in expected), output
        await world.stop()
