"""`sayso chat`: a conversation and its approvals in a terminal."""

import asyncio
import contextlib
import io
import re
import signal
import sys
import termios

from sayso.cli import files, temporary_gateway
from sayso.cli.api_client import ApiClient
from sayso.cli.conversation import Conversation
from sayso.cli.display import DIM, RED, Display
from sayso.config import Settings
from sayso.runtime.approvals import cards
from sayso.runtime.core.errors import Conflict, NotFound, Refused
from sayso.runtime.core.states import ACTIVE
from sayso.runtime.core.values import Json
from sayso.runtime.core.workspaces import OWN_FOLDER
from sayso.runtime.models.compaction import COMPACT
from sayso.runtime.ports.snapshots import APPLY_TOOL, UNDO_TOOL

HELP = """\
/new            Start a new conversation
/status         Show the session, its last turn and what waits for a decision
/retry          Answer the last message again, on a new branch
/plan GOAL      Make a plan for a goal, and work through it
/compact        Summarise the conversation, to make room
/diff           Show what the last run changed
/undo           Take back the last run's changes
/apply          Ask to apply the private copy's changes
/workspace [NAME]
                List the workspaces, or start a new conversation in one
/attach [PATH]  Send a file with the next message; alone, drop those attached
/save [FOLDER]  Save the files that the agent sent last, by default here
/approve        Look at a waiting request or question again, and decide it
/deny [REASON]  Deny the waiting call
/connections    List your connected accounts; with end NAME, end one
/quit           Leave, as do Ctrl-D and, at the prompt, Ctrl-C
Ctrl-C stops a running turn. Start a message with // to send one that begins with /."""
COMMANDS = {"/help", "/exit", *re.findall(r"^/\w+", HELP, re.MULTILINE)}
SYNONYMS = {"y": "approve", "yes": "approve", "n": "deny", "no": "deny"}


def chat(settings: Settings, session_id: str | None) -> None:
    _prepare_terminal()
    with temporary_gateway.gateway(settings) as url, asyncio.Runner() as runner:
        client = runner.run(_connect(url, settings))
        try:
            conversation = Conversation(runner, client, settings.data_dir / "terminal_session")
            failed = Terminal(conversation, settings.files.max_bytes).run_loop(session_id)
        finally:
            runner.run(client.http.close())
    if failed and not sys.stdin.isatty():  # Let a script detect the failure.
        sys.exit(1)


async def _connect(url: str, settings: Settings) -> ApiClient:
    return ApiClient(url, settings)  # aiohttp needs a running event loop to create a session.


def _prepare_terminal() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives `input` editing and history.
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Exiting by an exception lets a temporary gateway shut down in order.
        signal.signal(number, lambda *_: sys.exit(0))


class Terminal:
    def __init__(self, conversation: Conversation, max_file_bytes: int) -> None:
        self._conversation, self._display = conversation, Display()
        self._interactive = sys.stdin.isatty()
        self._failed = False
        self._max_file_bytes = max_file_bytes
        self._attached: list[Json] = []
        self._next_line = ""  # A command that was typed in place of an answer.

    def run_loop(self, session_id: str | None) -> bool:
        """Read and handle lines until the person leaves. Return whether anything failed."""
        try:
            self._open(session_id)
            while (line := self._next_line or self._read("> ")) not in ("/quit", "/exit"):
                self._next_line = ""
                try:
                    self._handle_line(line)
                except Refused as refusal:
                    self._show_error(refusal)
        except (EOFError, KeyboardInterrupt):
            if self._interactive:
                self._display.write("\n")
        return self._failed

    def _open(self, session_id: str | None) -> None:
        conversation = self._conversation
        if session_id:
            conversation.switch("" if session_id == "new" else session_id)
        else:
            with contextlib.suppress(NotFound):  # The session may have been erased since.
                conversation.switch(conversation.last_session_id())
        if self._interactive:
            self._display.line("Write a message. /help lists the commands, and Ctrl-D leaves.", DIM)
        last = conversation.last_message()
        if last and self._interactive:
            self._display.line(f"Going on from: {last['content'][:60]!r}. /new starts afresh.", DIM)
        if last and (run := conversation.run(last["runId"]))["status"] in ACTIVE:
            self._follow(run)
        else:
            self._ask_each(conversation.pending())

    def _handle_line(self, line: str) -> None:
        if not line.startswith("/") or line.startswith("//"):
            if line or self._attached:
                self._send(line.removeprefix("/"))
            return
        command, _, rest = line.partition(" ")
        match command:
            case "/help":
                self._display.line(HELP)
            case "/new":
                self._conversation.switch("")
                self._display.line("This is a new conversation.", DIM)
            case "/status":
                self._status()
            case "/retry":
                if (last := self._conversation.last_message()) is None:
                    raise Conflict("There is nothing to retry yet.")
                self._follow(self._conversation.send(None, replacesTurnId=last["turnId"]))
            case "/plan":
                self._send(rest, command="plan")
            case "/compact":
                self._follow(self._conversation.send(COMPACT, command="compact"))
            case "/diff" | "/undo" | "/apply":
                self._follow(self._conversation.send(command, command=command.removeprefix("/")))
            case "/workspace":
                self._workspace(rest.strip())
            case "/attach":
                self._attach(rest.strip())
            case "/save":
                self._save(rest.strip())
            case "/connections":
                self._connections(rest.split())
            case "/approve" | "/deny":
                self._decide_pending(command == "/deny", rest)
            case _:
                raise NotFound(f"There is no command {command}. /help lists them.")

    def _send(self, content: str, command: str | None = None) -> None:
        run = self._conversation.send(content, command=command, attachments=self._attached)
        self._attached = []
        self._follow(run)

    def _workspace(self, typed: str) -> None:
        offered = self._conversation.workspaces()
        own = OWN_FOLDER if OWN_FOLDER not in offered else f"({OWN_FOLDER})"
        choices = {name or own: name for name in offered}
        listed = f"The workspaces are: {', '.join(choices)}."
        if not typed:
            chosen = self._conversation.workspace or offered[0] or own
            self._display.line(f"{listed} New conversations begin in {chosen}.")
        elif typed in choices:
            self._conversation.switch("")
            self._conversation.workspace = choices[typed]
            self._display.line(f"This is a new conversation in {typed}.", DIM)
        else:
            raise NotFound(f"The agent has no workspace {typed}. {listed}")

    def _attach(self, path: str) -> None:
        if path:
            self._attached.append(files.attachment(files.typed_path(path), self._max_file_bytes))
        else:
            self._attached = []
        names = ", ".join(record["name"] for record in self._attached) or "no file"
        self._display.line(f"To go with the next message: {names}.", DIM)

    def _save(self, folder: str) -> None:
        if not (sent := self._conversation.last_files()):
            raise Conflict("The agent has sent no file in this conversation.")
        for file in sent:
            data = self._conversation.download(file)
            self._display.line(f"Saved {files.save(files.typed_path(folder), file['name'], data)}")

    def _status(self) -> None:
        conversation = self._conversation
        self._display.line(f"Session: {conversation.session_id or 'new'}")
        if last := conversation.last_message():
            self._display.line(f"Last turn: {conversation.run(last['runId'])['status']}")
        self._display.line(f"Waiting for a decision: {len(conversation.pending())}")

    def _connections(self, words: list[str]) -> None:
        if len(words) == 2 and words[0] == "end":
            self._conversation.disconnect(words[1])
        elif words:
            raise Conflict("Use /connections or /connections end NAME.")
        if not (found := self._conversation.connections()):
            self._display.line("No service here uses personal accounts.")
        for one in found:
            since = one["connectedAt"] and f"connected since {one['connectedAt']}"
            self._display.line(f"{one['service']}: {one['link'] or since or 'not connected'}")

    def _await_sign_in(self, request: Json) -> bool:
        """Show the Connect link, and return whether the request was settled meanwhile."""
        links = {one["service"]: one["link"] for one in self._conversation.connections()}
        if link := links.get(request["service"]):
            self._display.line(f"To connect your account at {request['service']}, open {link}")
            self._discard_typeahead()
            if self._read("Press Enter when you have signed in, or type deny: ") == "deny":
                return self._conversation.decide(request, "deny", {})
        if self._conversation.run(request["runId"])["approvalId"] != request["approvalId"]:
            return True
        self._display.line("Left waiting. /approve brings it back.", DIM)
        return False

    def _decide_pending(self, deny: bool, reason: str) -> None:
        """Handle /approve and /deny. Only denying the one pending call skips showing its card."""
        if not (requests := self._conversation.pending()):
            raise Conflict("Nothing waits for a decision here.")
        if not (deny and [request["kind"] for request in requests] == ["call"]):
            self._ask_each(requests)
        elif self._conversation.decide(requests[0], "deny", {"reason": reason}):
            self._follow_after(requests[0])

    def _ask_each(self, requests: list[Json]) -> None:
        for request in requests:
            if not self._next_line and self._ask(request):
                self._follow_after(request)

    def _follow_after(self, request: Json) -> None:
        self._follow(self._conversation.run(request["runId"]), request["approvalId"])

    def _follow(self, run: Json, after: str | None = None) -> None:
        """Show a run until it ends or is suspended. If it waits for a decision, ask for that."""
        try:
            run = self._conversation.follow(run["runId"], self._display.event, after)
        except KeyboardInterrupt:
            self._conversation.cancel(run)
            self._display.line("Stopped.", DIM)
            return
        finally:
            self._display.end_reply()
        self._failed |= run["status"] == "FAILED"
        if run["pauseReason"] == "user":
            self._display.line("Someone paused this turn. It can be resumed on the chat page.", DIM)
        elif run["approvalId"]:
            pending = self._conversation.pending()
            self._ask_each([r for r in pending if r["approvalId"] == run["approvalId"]])

    def _ask(self, request: Json) -> bool:
        """Ask the person to decide a request, and return whether it is now settled."""
        if request["kind"] == "connect":
            return self._await_sign_in(request)
        ask = self._answer if request["kind"] == "question" else self._choose
        if (answer := ask(request)) is None:
            self._display.line("Left waiting. /approve brings it back.", DIM)
            return False
        try:
            if self._conversation.decide(request, *answer):
                return True
            self._display.line("Your vote is counted. Others must agree too.", DIM)
        except Refused as refusal:
            self._show_error(refusal)
        # Someone else may have settled the request first.
        return bool(self._conversation.run(request["runId"])["approvalId"] != request["approvalId"])

    def _answer(self, request: Json) -> tuple[str, Json] | None:
        """Ask the agent's question. Return the choice and the request body, or None for later."""
        self._display.question(request)
        choices = {
            str(n): text for n, text in enumerate(request["arguments"].get("choices") or (), 1)
        }
        self._discard_typeahead()
        expected = "A number, your answer" if choices else "Your answer"
        line = self._read(f"{expected}, or Enter for later? ")
        # Other text with a slash, such as a path, is an answer.
        if line.startswith("/") and line.split()[0] in COMMANDS:
            self._next_line = line
            return None
        return ("answer", {"answer": choices.get(line, line)}) if line else None

    def _choose(self, request: Json) -> tuple[str, Json] | None:
        """Show a card. Return the choice and the request body, or None for an empty line."""
        self._display.card(request)
        choices = cards.CHOICES[request["kind"]]
        labels = [*choices.items(), *((scope, cards.GRANTS[scope]) for scope in request["offers"])]
        named = [c if c == label.lower() else f"{c} ({label})" for c, label in labels]
        is_editable = request["kind"] == "call" and request["tool"] not in (APPLY_TOOL, UNDO_TOOL)
        if is_editable and request["arguments"]:
            named.insert(len(choices), "edit NAME VALUE")
        question = f"{', '.join(named)}, or Enter for later? ".replace("deny,", "deny [reason],")
        synonyms = SYNONYMS | {label.lower(): choice for choice, label in choices.items()}
        self._discard_typeahead()
        while line := self._read(question):
            word, _, reason = line.removeprefix("/").partition(" ")
            choice = synonyms.get(word.lower(), word.lower())
            # "yes but not in production" is not a yes.
            if choice in choices and (choice == "deny" or not reason):
                return choice, {"reason": reason}
            if choice in request["offers"] and not reason:
                return "approve", {"grant": choice}
            if choice == "edit" and reason.strip():
                name, _, value = reason.strip().partition(" ")
                return choice, {"fields": {name.removesuffix(":"): value.strip()}}
            if choice == "quit":
                raise EOFError
            self._display.line("That is not one of the choices.", RED)
            # Stop, or a later line of the script might approve by accident.
            if not self._interactive:
                self._failed = True
                raise EOFError
        return None

    def _discard_typeahead(self) -> None:
        """Discard input that was typed before the request appeared, since it is not an answer."""
        if self._interactive:
            termios.tcflush(sys.stdin, termios.TCIFLUSH)

    def _read(self, prompt: str) -> str:
        return input(f"\n{prompt}" if self._interactive else "").strip()

    def _show_error(self, refusal: Refused) -> None:
        self._failed = True
        self._display.line(str(refusal), RED)
