"""Parses a shell command into its simple commands, for the guard to match against its rules."""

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

# Parsing runs on the event loop, so a command over these limits counts as not understood.
MAX_SCRIPTS, MAX_NODES = 12, 8000
MAX_STARTS = 12  # The most words after a wrapper that are tried as the start of its command.
# A command is plain if its syntax tree has only these types of node.
_PLAIN = {"program", "command", "command_name", "word", "number", "string", "string_content"}
_PLAIN |= {"raw_string", "concatenation", '"'}
MAX_CHAIN = 20
_JOINING = {"list", "pipeline", "redirected_statement", ";", "&&", "||", "|", "|&"}
_HARMLESS_REDIRECT = re.compile(rb"([12&]?>>? ?/dev/null|[12]?>&[12])")
# These programs run the command that is given in their arguments.
_WRAPPERS = {"sudo", "doas", "env", "nohup", "nice", "time", "timeout", "xargs", "exec", "command"}
_WRAPPERS |= {"setsid", "stdbuf", "builtin", "busybox", "watch", "flock", "ionice", "coproc"}
_WRAPPERS |= {"taskset", "chrt", "prlimit", "chroot", "unshare", "runuser", "strace"}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
_KEYWORDS = set("! { } [[ if then elif else fi for select while until do done case esac".split())
_SUBSTITUTION = re.compile(rb"\\.|(`|\$\()", re.DOTALL)


@dataclass(frozen=True)
class Parsed:
    """The simple commands in a script."""

    commands: tuple[str, ...]  # Each simple command, unquoted, with single spaces.
    compound: bool  # Whether the script is anything more than one plain command.
    understood: bool  # False if the script may run a command that is not listed here.
    # The words of each command, including the program's folder. Calls behind a wrapper such as
    # `sudo` are guesses, since any of the wrapper's arguments may start the command.
    calls: tuple[tuple[str, ...], ...] = ()
    wrapped_calls: tuple[tuple[str, ...], ...] = ()
    # If the script only chains and pipes plain commands, and writes no file: each as it is written.
    chain: tuple[str, ...] = ()


class _Word(NamedTuple):
    text: str
    literal: bool = True  # Whether the shell expands nothing in the word except wildcards.
    folder: str = ""  # The folder that was removed from the front of a program's path.

    @property
    def known(self) -> bool:
        """Whether the word names one definite program. `$CMD`, `r?` and `{a,b}` do not."""
        return self.literal and not re.search(r"[*?]|\[.|\{[^}]", self.text)


@functools.cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(script: str) -> Parsed:
    commands: dict[str, None] = {}
    direct: list[tuple[str, ...]] = []
    wrapped: list[tuple[str, ...]] = []
    scripts, understood, nodes_left = [script], True, MAX_NODES
    for number, inner in enumerate(scripts):  # The list grows as scripts are found inside scripts.
        root = _parser().parse(inner.encode()).root_node
        nodes_left -= root.descendant_count
        if len(scripts) > MAX_SCRIPTS or nodes_left < 0:
            return Parsed((), compound=True, understood=False)
        nodes = list(_walk(root))
        calls = [node for node in nodes if node.type == "command"]
        if number == 0:
            chain = _chain(root)
            # The regular expression is a safeguard, in case the shell reads a line differently.
            plain = (
                len(calls) == 1
                and _is_literal(root)
                and not re.search(r"[\n\r`]|\$\(", script.strip())
            )
        understood &= not (root.has_error or re.search(r"\\[ \t]#", inner))
        understood &= not any(map(_is_misparsed, nodes))
        late_arguments = _arguments_after_redirects(nodes)
        for call in calls:
            name = call.child_by_field_name("name")
            if name is None or not _word(name).known:
                understood = False
                continue
            arguments = call.children_by_field_name("argument") + late_arguments.get(
                call.end_byte, []
            )
            words = [_word(node) for node in (name, *arguments)]
            commands[" ".join(word.text for word in words)] = None
            direct.append(tuple(word.text for word in words))
            for variant in _variants(words):
                wrapped += [tuple(w.folder + w.text for w in variant)] if variant else []
                if variant is None or (found := _scripts_in(variant)) is None:
                    understood = False
                    continue
                commands[" ".join(word.text for word in variant)] = None
                understood &= all(word.literal for word in found)
                scripts += [word.text for word in found]
    compound = not (plain and understood)
    chain = chain if compound and understood else ()
    return Parsed(tuple(commands), compound, understood, tuple(direct), tuple(wrapped), chain)


def command_patterns(pattern: str) -> list[str]:
    """Return a guard rule's pattern as written, and in the form of `Parsed.commands`."""
    if not re.search(r"[\n;&|<>()`$]", pattern.strip()):  # Only a simple command is normalised.
        with contextlib.suppress(ValueError):
            words = shlex.split(pattern)
            # Without its quotes, an argument that holds a space would match as two.
            if words and not any(len(word.split()) != 1 for word in words):
                return list(dict.fromkeys([pattern, " ".join(words)]))
    return list(dict.fromkeys([pattern, pattern.strip()]))


def patterns_with_options(pattern: str) -> list[str]:
    """Widen a pattern so that options may come before its first few words.

    So `kubectl delete*` also matches `kubectl -n prod delete pod web`.
    """
    first, *rest = pattern.split(" ")
    choices = [
        (word, f"-* {word}") if n < 3 and word[:1] not in ("", "-", "*") else (word,)
        for n, word in enumerate(rest)
    ]
    return [" ".join([first, *words]) for words in itertools.product(*choices)]


def _chain(root: Node) -> tuple[str, ...]:
    """Return the commands that a script joins, or nothing if it does anything else."""
    commands, pending = [], list(reversed(root.children))
    while pending:
        node = pending.pop()
        if node.type in _JOINING:
            pending += reversed(node.children)
        elif node.type == "command" and _is_literal(node):
            commands.append(_text(node).decode())
        elif not (node.type == "file_redirect" and _HARMLESS_REDIRECT.fullmatch(_text(node))):
            return ()
    is_odd = re.search(rb"[\r`]|\$\(|\\\n", _text(root)) or any("\n" in c for c in commands)
    return () if is_odd or len(commands) > MAX_CHAIN else tuple(commands)


def _is_misparsed(node: Node) -> bool:
    """Whether the grammar is known to parse this node unlike bash, and so to hide a command."""
    match node.type:
        case "command" | "file_redirect":
            # The grammar may join two lines, or split a word that continues on the next line.
            text, start = _text(node), node.start_byte
            pairs = itertools.pairwise(node.children)
            gaps = (text[a.end_byte - start : b.start_byte - start] for a, b in pairs)
            return any(gap == b"\\\n" or b"\n" in gap.replace(b"\\\n", b"") for gap in gaps)
        case "command_name":  # After `!` or `time`, the grammar mistakes a keyword for a program.
            return _text(node).decode() in _KEYWORDS
        case "word" | "regex" | "extglob_pattern":
            return _count_substitutions(node) > 0 or _text(node).startswith(b"\n")
        case "command_substitution":
            return _text(node).startswith(b"`") and b"\\`" in _text(node)
        case "heredoc_start":  # The grammar extends the delimiter to the next space.
            return re.search(rb"[;&|]", _text(node)) is not None
        case "heredoc_redirect":
            parts = {child.type: child for child in node.children}
            start_word, body = parts.get("heredoc_start"), parts.get("heredoc_body")
            if not start_word or not body or re.search(rb"['\"\\]", _text(start_word)):
                return False  # The delimiter is quoted, so nothing in the body is run.
            parsed = (child for child in body.children if child.type != "heredoc_content")
            return _count_substitutions(body) > sum(map(_count_substitutions, parsed))
    return False


def _arguments_after_redirects(nodes: list[Node]) -> dict[int, list[Node]]:
    """Find the arguments that follow a redirection, which the grammar assigns to the redirection.

    They are keyed by the byte offset at which their command ends.
    """
    found: dict[int, list[Node]] = {}
    for node in nodes:
        if node.type == "redirected_statement" and (body := node.child_by_field_name("body")):
            for redirect in node.children_by_field_name("redirect"):
                words = found.setdefault(body.end_byte, [])
                words += redirect.children_by_field_name("destination")[1:]
                words += redirect.children_by_field_name("argument")
    return found


def _variants(words: list[_Word]) -> Iterator[list[_Word] | None]:
    """Yield the command without its folder, and each command that it runs, as `sudo` and `find` do.

    None stands for a command that could be anything.
    """
    name = _strip_folder(words[0]).text
    starts: list[int] = []
    if name in _WRAPPERS:
        starts = [n for n, w in enumerate(words) if n and not re.match(r"-|\d+$|\w+=", w.text)]
    elif name == "find":
        actions = ("-exec", "-execdir", "-ok", "-okdir")
        starts = [n + 1 for n, word in enumerate(words[:-1]) if word.text in actions]
    yield [_strip_folder(words[0]), *words[1:]]
    for before, start in itertools.pairwise([0, *starts]):
        program = name == "find" or _strip_folder(words[before]).text in _WRAPPERS
        if program and not words[start].known:
            yield None
    for start in starts[:MAX_STARTS]:
        rest = [_strip_folder(words[start]), *words[start + 1 :]]
        if name == "find":
            rest = list(itertools.takewhile(lambda word: word.text not in (";", "+"), rest))
        if rest:
            yield rest
        if rest and any(_strip_folder(word).text == "xargs" for word in words[:start]):
            yield [*rest, _Word("…", literal=False)]  # xargs adds arguments.


def _scripts_in(words: list[_Word]) -> list[_Word] | None:
    """Return the shell code in a command's arguments, or None if it runs code from elsewhere."""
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


def _count_substitutions(node: Node) -> int:
    return sum(map(bool, _SUBSTITUTION.findall(_text(node))))


def _is_literal(root: Node) -> bool:
    return all(node.type in _PLAIN for node in _walk(root))


def _word(node: Node) -> _Word:
    text, literal = _text(node).decode(), _is_literal(node)
    if re.search(r"['\"\\]", text) and (literal or not _count_substitutions(node)):
        with contextlib.suppress(ValueError):
            text = " ".join(shlex.split(re.sub(r"^\$(?=')|\\\n", "", text)))
    return _Word(text, literal)


def _strip_folder(word: _Word) -> _Word:
    name = word.text.rpartition("/")[2] or word.text
    return word._replace(text=name, folder=word.folder + word.text.removesuffix(name))
