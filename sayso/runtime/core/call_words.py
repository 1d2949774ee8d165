"""Describes a tool call in words, for progress messages and for cards that have no summary."""

from collections.abc import Callable

from sayso.runtime.core import diff_files
from sayso.runtime.core.i18n import Text, with_full_stop
from sayso.runtime.core.records import Decision
from sayso.runtime.core.values import ToolCall

SUBJECT_CHARACTERS = 80
# The argument that says what a built-in tool's call is about.
_SUBJECTS = {
    "shell": "command",
    "read_file": "path",
    "write_file": "path",
    "edit_file": "path",
    "send_file": "path",
    "list_files": "path",
    "search_files": "pattern",
    "web_fetch": "url",
    "http_request": "url",
    "web_search": "query",
    "search_knowledge": "query",
    "search_conversations": "query",
    "load_skill": "name",
    "delegate": "agent",
    "post_message": "chat",
    "coding_agent": "name",
    "coding_agent_call": "title",
}


def subject_of(call: ToolCall, mask: Callable[[str], str] = str) -> str:
    """Return the start of a built-in tool's main argument on one line, or else an empty string."""
    value = call.arguments.get(_SUBJECTS[call.tool]) if call.tool in _SUBJECTS else None
    if not isinstance(value, str):
        return "." if call.tool == "list_files" else ""
    # Mask before cutting, because half a secret would no longer be recognised.
    return shorten(" ".join(mask(value)[: SUBJECT_CHARACTERS * 8].split()), SUBJECT_CHARACTERS)


def subject_of_request(decision: Decision) -> str:
    """Say in one line what a request is about: its main argument, or else the files it changes."""
    call = decision.call
    if call and call.tool in ("write_file", "edit_file"):
        return " ".join(str(call.arguments.get("path", "")).split())  # Its end matters most.
    if call and call.tool == "shell":  # Joined lines would read as another command.
        first, _, more = str(call.arguments.get("command", "")).strip().partition("\n")
        return shorten(first + " …" * bool(more), SUBJECT_CHARACTERS)
    if subject := subject_of(call) if call else "":
        return subject
    paths = [file.path for file in diff_files.split(decision.diff or "") if file.path]
    if len(paths) > 1:
        return Text("{names} and {count} more", names=paths[0], count=len(paths) - 1)
    return paths[0] if paths else ""


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def describe(tool: str, subject: str, quote: Callable[[str], str] = str) -> Text:
    """Say what a call does, without a full stop. `quote` formats each value that a model wrote."""
    if subject and (words := _with_subject(tool, quote(subject))):
        return words
    if words := _without_subject(tool):
        return words
    server, _, name = shorten(tool, SUBJECT_CHARACTERS).partition("__")
    if server and name:
        return Text("Use the tool {tool} of {server}", tool=quote(name), server=quote(server))
    return Text("Use the tool {tool}", tool=quote(shorten(tool, SUBJECT_CHARACTERS)))


def summary_of(decision: Decision) -> str | None:
    """Return what approving a call or a plan would do. Other kinds of decision have no summary."""
    if decision.summary or not (call := decision.call):
        return decision.summary
    if decision.kind == "plan":
        return Text("Work through this plan.")
    if decision.kind != "call":
        return None
    if call.tool == "shell":  # The card shows the whole command.
        return Text("Run this command.")
    return with_full_stop(describe(call.tool, subject_of(call)))


def _with_subject(tool: str, subject: str) -> Text | None:
    return {
        "shell": Text("Run {command}", command=subject),
        "read_file": Text("Read {path}", path=subject),
        "write_file": Text("Write {path}", path=subject),
        "edit_file": Text("Edit {path}", path=subject),
        "send_file": Text("Send {path}", path=subject),
        "list_files": Text("List the folder {path}", path=subject),
        "search_files": Text("Search the files for {query}", query=subject),
        "web_fetch": Text("Read the page {url}", url=subject),
        "http_request": Text("Send a request to {url}", url=subject),
        "web_search": Text("Search the web for {query}", query=subject),
        "search_knowledge": Text("Search the knowledge base for {query}", query=subject),
        "search_conversations": Text("Search earlier conversations for {query}", query=subject),
        "load_skill": Text("Read the skill {name}", name=subject),
        "delegate": Text("Hand a task to the agent {name}", name=subject),
        "post_message": Text("Post a message to {chat}", chat=subject),
        "coding_agent": Text("Start the coding agent {name}", name=subject),
        "coding_agent_call": Text("Make the call {title}", title=subject),
    }.get(tool)


def _without_subject(tool: str) -> Text | None:
    return {
        "apply_changes": Text("Apply the changes to the real folder"),
        "update_copy": Text("Update the copy from the real folder"),
        "ask_user": Text("Ask a question"),
        "current_time": Text("Look up the time"),
        "load_tools": Text("Load more tools"),
        "remember": Text("Remember a fact"),
        "forget": Text("Forget a fact"),
        "read_chat": Text("Read the chat's recent messages"),
        "schedule": Text("Set up a schedule"),
        "list_schedules": Text("List the schedules"),
        "cancel_schedule": Text("Delete a schedule"),
    }.get(tool)
