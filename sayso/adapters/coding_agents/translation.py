"""Describes a coding agent's tool calls as calls of Sayso's tools, so that the same rules apply.

A call is given a built-in tool's name only if that tool's arguments say all that it would do.
"""

import difflib
import posixpath
import shlex
from pathlib import PurePosixPath
from typing import Any

import orjson

from sayso.adapters.tools.confinement import SANDBOX_WORKSPACE
from sayso.runtime.core.records import Outcome
from sayso.runtime.core.values import Json
from sayso.runtime.ports.coding_agents import OTHER_TOOL
from sayso.runtime.ports.coding_process import AgentCall

PRINTED = "printed"  # The key under which the client collects the pieces that `printed` finds.
_WORKSPACE = str(SANDBOX_WORKSPACE)
# These keys of a command's input change nothing about what it does.
_COMMAND_KEYS = {"command", "cwd", "description", "timeout"}
_EDIT_KEYS = {"file_path", "old_string", "new_string", "replace_all"}


def describe(call: Json) -> AgentCall:
    """`call` has all that the agent has reported about the call, under the protocol's own keys."""
    given = call.get("rawInput")
    tool, arguments = _as_built_in(call, given if isinstance(given, dict) else {}) or _other(call)
    return AgentCall(call["toolCallId"], tool, arguments)


def outcome_of(call: Json) -> Outcome:
    blocks = (item["content"] for item in call.get("content", ()) if item["type"] == "content")
    text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    text = text or call.get(PRINTED, "")
    output: Any = call.get("rawOutput")
    if isinstance(output, dict):
        output = output.get("formatted_output", output.get("output", output))
    if isinstance(output, str) or (output and not text):
        text = output if isinstance(output, str) else orjson.dumps(output).decode()
    text = text or "The call gave no output."
    return Outcome(call.get("status") == "completed", text)


def printed(update: Json) -> str:
    """Return the piece of a command's output that an update holds. Codex reports output so."""
    meta = update.get("_meta") or {}
    piece = meta.get("terminal_output_delta") or meta.get("terminal_output")
    return str(piece.get("data") or "") if isinstance(piece, dict) else ""


def _as_built_in(call: Json, given: Json) -> tuple[str, Json] | None:
    kind, paths = call.get("kind"), _paths(call)
    if (command := _command(given)) and given.keys() <= _COMMAND_KEYS:
        return "shell", {"command": command}
    if len(paths) != 1 or paths[0].startswith("/"):
        return None
    if kind == "read" and not command:
        return "read_file", {"path": paths[0]}
    if kind != "edit" or _relative(str(given.get("file_path"))) != paths[0]:
        return None
    if given.keys() == {"file_path", "content"}:
        return "write_file", {"path": paths[0], "content": given["content"]}
    if given.keys() <= _EDIT_KEYS and given.get("old_string"):
        edit = {"path": paths[0], "old": given["old_string"], "new": given.get("new_string")}
        return "edit_file", edit | ({"replace_all": True} if given.get("replace_all") else {})
    return None


def _other(call: Json) -> tuple[str, Json]:
    given, diffs = call.get("rawInput"), _diffs(call)
    arguments = {
        "kind": call.get("kind", "other"),
        "title": call.get("title", ""),
        "command": _command(given) if isinstance(given, dict) else None,
        "paths": _paths(call),
        "input": given,
        "diff": "\n".join(map(_unified, diffs)),
    }
    return OTHER_TOOL, {name: value for name, value in arguments.items() if value}


def _command(given: Json) -> str | None:
    command, folder = given.get("command"), given.get("cwd") or _WORKSPACE
    if isinstance(command, list):
        command = shlex.join(map(str, command))
    if not isinstance(command, str):
        return None
    return command if folder == _WORKSPACE else f"cd {shlex.quote(str(folder))} && {command}"


def _diffs(call: Json) -> list[Json]:
    return [item for item in call.get("content", ()) if item["type"] == "diff"]


def _paths(call: Json) -> list[str]:
    """The paths that the call names. Those in the workspace are relative to it."""
    named = (*call.get("locations", ()), *_diffs(call))
    return list(dict.fromkeys(_relative(item["path"]) for item in named))


def _relative(path: str) -> str:
    whole = PurePosixPath(posixpath.normpath(posixpath.join(_WORKSPACE, path)))
    return str(whole.relative_to(_WORKSPACE) if whole.is_relative_to(_WORKSPACE) else whole)


def _unified(diff: Json) -> str:
    path, old = _relative(diff["path"]), diff.get("oldText")
    before, after = (text.splitlines() for text in (old or "", diff["newText"]))
    lines = list(difflib.unified_diff(before, after, lineterm=""))[2:]
    return "\n".join([f"--- {'/dev/null' if old is None else path}", f"+++ {path}", *lines])
