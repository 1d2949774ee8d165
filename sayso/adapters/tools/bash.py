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

MAX_NESTING = 8  # Of `sh -c "sh -c …"`. Anything deeper counts as not understood.
MAX_COMMANDS = 500
# A command is plain only if it is made of these alone.
_PLAIN = {"program", "command", "command_name", "word", "number", "string", "string_content"}
_PLAIN |= {"raw_string", "concatenation", '"'}
# These run the command that their arguments spell out.
_WRAPPERS = {"sudo", "doas", "env", "nohup", "nice", "time", "timeout", "xargs", "exec", "command"}
_INTERPRETERS = {"sh", "bash", "dash", "zsh", "eval"}


@dataclass(frozen=True)
class Parsed:
    commands: tuple[str, ...]  # Each simple command, unquoted, with single spaces.
    compound: bool
    understood: bool


@functools.cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(script: str, depth: int = 0) -> Parsed:
    root = _parser().parse(script.encode()).root_node
    calls = [node for node in _walk(root) if node.type == "command"]
    if depth > MAX_NESTING or len(calls) > MAX_COMMANDS:
        return Parsed((), compound=True, understood=False)
    understood = not root.has_error
    commands: list[str] = []
    for call in calls:
        name = call.child_by_field_name("name")
        if name is None or not _literal(name):
            understood = False  # `$CMD` could be anything.
            continue
        words = [_unquoted(node) for node in (name, *call.children_by_field_name("argument"))]
        for spelled in _spellings(words):
            commands.append(" ".join(spelled))
            if spelled[0] in _INTERPRETERS:
                inner = parse(" ".join(w for w in spelled[1:] if not w.startswith("-")), depth + 1)
                commands += inner.commands
                understood &= inner.understood
    plain = (
        len(calls) == 1
        and _literal(root)
        # A second line of defence, in case this parser and the shell ever read a line differently.
        and not re.search(r"[\n\r`]|\$\(", script.strip())
    )
    return Parsed(tuple(dict.fromkeys(commands)), not (plain and understood), understood)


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
