"""What a shell command is made of, by a real parse, for the guard's patterns."""

import contextlib
import functools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

# Parsing happens on the event loop. A command beyond these counts as not understood.
MAX_SCRIPTS, MAX_COMMANDS = 12, 1000
# A command is plain only if it is made of these alone.
_PLAIN = {"program", "command", "command_name", "word", "number", "string", "string_content"}
_PLAIN |= {"raw_string", "concatenation", '"'}
# These run the command that their arguments spell out.
_WRAPPERS = {"sudo", "doas", "env", "nohup", "nice", "time", "timeout", "xargs", "exec", "command"}
_WRAPPERS |= {"setsid", "stdbuf", "builtin", "busybox", "watch", "flock", "ionice"}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}


@dataclass(frozen=True)
class Parsed:
    commands: tuple[str, ...]  # Each simple command, unquoted, with single spaces.
    compound: bool
    understood: bool


@functools.cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(script: str) -> Parsed:
    commands: dict[str, None] = {}
    scripts, understood = [script], True
    for number, inner in enumerate(scripts):  # It grows as scripts are found inside scripts.
        root = _parser().parse(inner.encode()).root_node
        calls = [node for node in _walk(root) if node.type == "command"]
        if number >= MAX_SCRIPTS or len(commands) + len(calls) > MAX_COMMANDS:
            return Parsed((), compound=True, understood=False)
        if number == 0:
            # The pattern is a second line of defence, should the shell read a line differently.
            plain = (
                len(calls) == 1
                and _literal(root)
                and not re.search(r"[\n\r`]|\$\(", script.strip())
            )
        understood &= not root.has_error
        for call in calls:
            name = call.child_by_field_name("name")
            if name is None or not _literal(name):
                understood = False  # `$CMD` could be anything.
                continue
            words = [_unquoted(node) for node in (name, *call.children_by_field_name("argument"))]
            for spelled in _spellings(words):
                commands[" ".join(spelled)] = None
                found = _scripts_in(spelled)
                understood &= found is not None
                scripts += found or ()
    return Parsed(tuple(commands), not (plain and understood), understood)


def _scripts_in(words: list[str]) -> list[str] | None:
    """The shell code among a command's arguments. None if it runs code that we cannot see."""
    name, *arguments = words
    if name == "eval":
        return [" ".join(arguments)]
    if name not in _SHELLS:
        return []
    for position, argument in enumerate(arguments):
        if re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*", argument):
            return [word for word in arguments[position + 1 :] if not word.startswith("-")]
    from_file = arguments and not arguments[0].startswith(("-", "+", "/dev/"))
    return [] if from_file else None


def _walk(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        yield (node := stack.pop())
        stack += reversed(node.children)


def _literal(root: Node) -> bool:
    return all(node.type in _PLAIN for node in _walk(root))


def _unquoted(node: Node) -> str:
    text = (node.text or b"").decode()
    if _literal(node):
        with contextlib.suppress(ValueError):
            return " ".join(shlex.split(text))
    return text


def _spellings(words: list[str]) -> Iterator[list[str]]:
    """The command as typed, without its folder, and without a wrapper such as `sudo -u me`."""
    yield words
    starts = range(min(len(words), 12)) if PurePosixPath(words[0]).name in _WRAPPERS else [0]
    for start in starts:
        bare = [PurePosixPath(words[start]).name, *words[start + 1 :]]
        if bare != words:
            yield bare
