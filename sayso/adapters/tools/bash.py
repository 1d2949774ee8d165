"""What a shell command is made of, by a real parse, for the guard's patterns."""

import contextlib
import functools
import itertools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

# Parsing happens on the event loop. A command beyond these counts as not understood.
MAX_SCRIPTS, MAX_NODES = 12, 8000
MAX_STARTS = 12  # Words after a wrapper at which its command may start.
# A command is plain only if it is made of these alone.
_PLAIN = {"program", "command", "command_name", "word", "number", "string", "string_content"}
_PLAIN |= {"raw_string", "concatenation", '"'}
# These run the command that their arguments spell out.
_WRAPPERS = {"sudo", "doas", "env", "nohup", "nice", "time", "timeout", "xargs", "exec", "command"}
_WRAPPERS |= {"setsid", "stdbuf", "builtin", "busybox", "watch", "flock", "ionice", "coproc"}
_WRAPPERS |= {"taskset", "chrt", "prlimit", "chroot", "unshare", "runuser", "strace"}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_KEYWORDS = set("! { } [[ if then elif else fi for select while until do done case esac".split())
_SUBSTITUTION = re.compile(rb"\\.|(`|\$\()", re.DOTALL)


@dataclass(frozen=True)
class Parsed:
    commands: tuple[str, ...]  # Each simple command, unquoted, with single spaces.
    compound: bool
    understood: bool
    # The words of each of those, with the program's folder. Those behind a wrapper such as `sudo`
    # are guesses, since any of the wrapper's arguments may begin one.
    calls: tuple[tuple[str, ...], ...] = ()
    wrapped_calls: tuple[tuple[str, ...], ...] = ()


class _Word(NamedTuple):
    text: str
    literal: bool = True  # The shell expands nothing in it, bar patterns.
    folder: str = ""  # What was taken off the front of a program's path.

    @property
    def known(self) -> bool:
        """As a program's name. `$CMD`, `r?` and `{a,b}` could be anything."""
        return self.literal and not re.search(r"[*?]|\[.|\{[^}]", self.text)


@functools.cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(script: str) -> Parsed:
    commands: dict[str, None] = {}
    direct: list[tuple[str, ...]] = []
    wrapped: list[tuple[str, ...]] = []
    scripts, understood, room = [script], True, MAX_NODES
    for number, inner in enumerate(scripts):  # It grows as scripts are found inside scripts.
        root = _parser().parse(inner.encode()).root_node
        room -= root.descendant_count
        if len(scripts) > MAX_SCRIPTS or room < 0:
            return Parsed((), compound=True, understood=False)
        nodes = list(_walk(root))
        calls = [node for node in nodes if node.type == "command"]
        if number == 0:
            # The pattern is a second line of defence, should the shell read a line differently.
            plain = (
                len(calls) == 1
                and _literal(root)
                and not re.search(r"[\n\r`]|\$\(", script.strip())
            )
        understood &= not (root.has_error or re.search(r"\\[ \t]#", inner))
        understood &= not any(map(_misread, nodes))
        strays = _strays(nodes)
        for call in calls:
            name = call.child_by_field_name("name")
            if name is None or not _word(name).known:
                understood = False
                continue
            arguments = call.children_by_field_name("argument") + strays.get(call.end_byte, [])
            words = [_word(node) for node in (name, *arguments)]
            commands[" ".join(word.text for word in words)] = None
            direct.append(tuple(word.text for word in words))
            for spelled in _spellings(words):
                wrapped += [tuple(w.folder + w.text for w in spelled)] if spelled else []
                if spelled is None or (found := _scripts_in(spelled)) is None:
                    understood = False
                    continue
                commands[" ".join(word.text for word in spelled)] = None
                understood &= all(word.literal for word in found)
                scripts += [word.text for word in found]
    compound = not (plain and understood)
    return Parsed(tuple(commands), compound, understood, tuple(direct), tuple(wrapped))


def command_patterns(pattern: str) -> list[str]:
    """A guard rule's pattern as it is written, and as `Parsed.commands` would spell it."""
    if not re.search(r"[\n;&|<>()`$]", pattern.strip()):  # Only a simple command is respelled.
        with contextlib.suppress(ValueError):
            words = shlex.split(pattern)
            # Without its quotes, an argument that holds a space would match as two.
            if words and not any(len(word.split()) != 1 for word in words):
                return list(dict.fromkeys([pattern, " ".join(words)]))
    return list(dict.fromkeys([pattern, pattern.strip()]))


def _misread(node: Node) -> bool:
    """Where the grammar is known to differ from bash, which would run a command that it hides."""
    match node.type:
        case "command" | "file_redirect":
            # It can join two lines, and split a word that goes on in the next line.
            text, start = _text(node), node.start_byte
            pairs = itertools.pairwise(node.children)
            gaps = (text[a.end_byte - start : b.start_byte - start] for a, b in pairs)
            return any(gap == b"\\\n" or b"\n" in gap.replace(b"\\\n", b"") for gap in gaps)
        case "command_name":  # After `!` or `time`, it takes a keyword for a program.
            return _text(node).decode() in _KEYWORDS
        case "word" | "regex" | "extglob_pattern":
            return _substitutions(node) > 0 or _text(node).startswith(b"\n")
        case "command_substitution":
            return _text(node).startswith(b"`") and b"\\`" in _text(node)
        case "heredoc_start":  # It reads on to the next space.
            return re.search(rb"[;&|]", _text(node)) is not None
        case "heredoc_redirect":
            parts = {child.type: child for child in node.children}
            start_word, body = parts.get("heredoc_start"), parts.get("heredoc_body")
            if not start_word or not body or re.search(rb"['\"\\]", _text(start_word)):
                return False  # Quoted, so that nothing in it is run.
            parsed = (child for child in body.children if child.type != "heredoc_content")
            return _substitutions(body) > sum(map(_substitutions, parsed))
    return False


def _strays(nodes: list[Node]) -> dict[int, list[Node]]:
    """The grammar gives the words after a redirection to it. By where their command ends."""
    found: dict[int, list[Node]] = {}
    for node in nodes:
        if node.type == "redirected_statement" and (body := node.child_by_field_name("body")):
            for redirect in node.children_by_field_name("redirect"):
                words = found.setdefault(body.end_byte, [])
                words += redirect.children_by_field_name("destination")[1:]
                words += redirect.children_by_field_name("argument")
    return found


def _spellings(words: list[_Word]) -> Iterator[list[_Word] | None]:
    """The command without its folder, and those that it runs, as `sudo -u me` and `find` do.

    None stands for one that could be anything.
    """
    name = _bare(words[0]).text
    starts: list[int] = []
    if name in _WRAPPERS:
        starts = [n for n, w in enumerate(words) if n and not re.match(r"-|\d+$|\w+=", w.text)]
    elif name == "find":
        actions = ("-exec", "-execdir", "-ok", "-okdir")
        starts = [n + 1 for n, word in enumerate(words[:-1]) if word.text in actions]
    yield [_bare(words[0]), *words[1:]]
    for before, start in itertools.pairwise([0, *starts]):
        program = name == "find" or _bare(words[before]).text in _WRAPPERS
        if program and not words[start].known:
            yield None
    for start in starts[:MAX_STARTS]:
        rest = [_bare(words[start]), *words[start + 1 :]]
        if name == "find":
            rest = list(itertools.takewhile(lambda word: word.text not in (";", "+"), rest))
        if rest:
            yield rest
        if rest and any(_bare(word).text == "xargs" for word in words[:start]):
            yield [*rest, _Word("…", literal=False)]  # It adds arguments.


def _scripts_in(words: list[_Word]) -> list[_Word] | None:
    """The shell code among a command's arguments. None if it runs code that we cannot see."""
    name, arguments = words[0].text, words[1:]
    operands = [word for word in arguments if not word.text.startswith(("-", "+"))]
    if name == "eval":
        text = " ".join(word.text for word in arguments).removeprefix("-- ")
        return [_Word(text, all(word.literal for word in arguments))]
    if name == "trap":
        return operands[:1]
    if name == "watch":
        return [word for word in operands if " " in word.text]
    if name == "alias" or (name == "env" and any(w.text.startswith("-S") for w in arguments)):
        return None
    if name in _SHELLS or name in ("su", "runuser", "flock"):
        for position, argument in enumerate(arguments):
            if re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*|--command", argument.text):
                after = arguments[position + 1 :]
                return [word for word in after if not word.text.startswith("-")][:1]
    if name not in _SHELLS and name not in ("source", "."):
        return []
    file = next((w.text for w in arguments if not re.fullmatch("-[euvx]+", w.text)), "-")
    return None if file.startswith(("-", "+", "/dev/", "/proc/", "<(")) else []


def _walk(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        yield (node := stack.pop())
        stack += reversed(node.children)


def _text(node: Node) -> bytes:
    return node.text or b""


def _substitutions(node: Node) -> int:
    return sum(map(bool, _SUBSTITUTION.findall(_text(node))))


def _literal(root: Node) -> bool:
    return all(node.type in _PLAIN for node in _walk(root))


def _word(node: Node) -> _Word:
    text, literal = _text(node).decode(), _literal(node)
    if re.search(r"['\"\\]", text) and (literal or not _substitutions(node)):
        with contextlib.suppress(ValueError):
            text = " ".join(shlex.split(re.sub(r"^\$(?=')|\\\n", "", text)))
    return _Word(text, literal)


def _bare(word: _Word) -> _Word:
    name = word.text.rpartition("/")[2] or word.text
    return word._replace(text=name, folder=word.folder + word.text.removesuffix(name))
