"""What Sayso parses itself, on generated input. Markdown's turn is in `channels/test_markup.py`."""

import contextlib
import functools
import gzip
import io
import itertools
import json
import operator
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sayso.adapters.models.openai.assembler import ChatAssembler
from sayso.adapters.store import database
from sayso.adapters.tools import bash
from sayso.runtime.core.errors import Invalid
from sayso.runtime.history import archive
from tests.fakes.model import delta
from tests.support.asking import Heard

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def cut(data, text):
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6))), len(text)]
    return [text[a:b] for a, b in itertools.pairwise(edges)]


@seeded
@given(st.text(), st.lists(st.dictionaries(st.text(max_size=4), VALUES), max_size=3), st.data())
def test_a_stream_gives_the_same_reply_however_it_is_cut_and_interleaved(text, calls, data):
    text = f"So {text}"  # Spaces at the start are dropped on purpose.
    streams = [[delta(content=piece) for piece in cut(data, text)]]
    for index, arguments in enumerate(calls):
        repeats = data.draw(st.booleans())  # Some servers label every piece.
        streams.append([])
        for number, piece in enumerate(cut(data, json.dumps(arguments))):
            labelled = repeats or not number
            function = {"name": f"tool{index}" if labelled else None, "arguments": piece}
            call = {"index": index, "id": f"id{index}" if labelled else None, "function": function}
            streams[-1].append(delta(tool_calls=[call]))
    assembler = ChatAssembler("m", heard := Heard())
    for stream in data.draw(st.permutations([s for s in streams for _ in s])):
        assembler.feed(stream.pop(0))
    message = assembler.result().message
    assert message.content == heard.text == text
    assert {c.tool: c.arguments for c in message.calls} == {
        f"tool{index}": arguments for index, arguments in enumerate(calls)
    }


SPELLINGS = ["risky", "'risky'", 'ri"sk"y', r"r\isky", "./risky", "ris\\\nky", "$'risky'", "ris?y"]
SHAPES = [
    *(f"safe a{between}@" for between in (";", "&&", "|", "&", "\n", " # c\n", "\\\n;", "|&")),
    *("safe $(@)", 'safe "$(@)"', "safe `@`", "safe <(@)", "safe ${x:-$(@)}", "safe $((`@`))"),
    *("(@)", "{ @; }", "! @", "x=1 @", "x=$(@)", ">out @", "@ 2>&1", "safe >$(@)", "safe <<<$(@)"),
    *("if @; then safe; fi", "for x in 1; do @; done", "case x in x) @;; esac", "[[ $(@) ]]"),
    *("safe <<E\n$(@)\nE", "safe <<E\n`@`\nE", "safe <<E; @\nE", "f() { @; }; f", "x=(`@`)"),
    *("env @", "command @", "time @", "nice -n 1 @", "exec @", "xargs @", "eval @"),
    *("bash -c '@'", 'bash -c "@"', "eval '@'", "trap '@' EXIT", "echo '@' | bash"),
]


@pytest.fixture(scope="module")
def programs_run_by(tmp_path_factory):
    """Real bash, in a folder where the only programs note that they ran."""
    folder = tmp_path_factory.mktemp("bash")
    for name in ("safe", "risky"):
        (folder / name).write_text(f"#!/bin/sh\necho {name} >&9\n")
        (folder / name).chmod(0o700)
    for name in ("bash", "env", "nice", "xargs"):
        (folder / name).symlink_to(shutil.which(name))

    def run(command):
        line = ["/bin/sh", "-c", 'exec bash -c "$0" 9>&1 >/dev/null 2>&1 </dev/null', command]
        ran = subprocess.run(
            line, cwd=folder, env={"PATH": folder}, capture_output=True, timeout=20
        )
        return ran.stdout.decode().split()

    return run


@settings(seeded, max_examples=400)
@example("ris?y", ["env @", "env @"])
@example("ris\\\nky", [">out @", "env @"])
@example("risky", ["trap '@' EXIT"])
@example("risky", ["{ @; }", "! @"])
@example("risky", ["for x in 1; do @; done", "time @"])
@given(st.sampled_from(SPELLINGS), st.lists(st.sampled_from(SHAPES), max_size=3))
def test_no_program_that_bash_runs_is_hidden_from_the_guard(programs_run_by, command, shapes):
    for shape in shapes:
        command = shape.replace("@", command)
    parsed, ran = bash.parse(command), programs_run_by(command)
    if parsed.understood:
        assert set(ran) <= {seen.split()[0] for seen in parsed.commands if seen.strip()}
    if command.startswith("safe ") and not parsed.compound:  # Then `safe *` would allow it.
        assert ran == ["safe"]
    if parsed.chain and all(part.startswith("safe ") for part in parsed.chain):
        assert set(ran) <= {"safe"}


def paths(value, path=()):
    inner = value.items() if isinstance(value, dict) else ()
    for key, item in enumerate(value) if isinstance(value, list) else inner:
        yield (*path, key)
        yield from paths(item, (*path, key))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    database.prepare(path := tmp_path_factory.mktemp("import") / "sayso.db")
    return path


EXPORT = gzip.decompress(max(Path(__file__).parent.glob("fixtures/*.jsonl.gz")).read_bytes())
PLACES = list(paths([json.loads(line) for line in EXPORT.splitlines()]))


class Undo(Exception):
    pass


@seeded
@given(st.sampled_from(PLACES), VALUES)
def test_a_damaged_export_is_refused_by_its_line_or_comes_in_whole(store, place, value):
    lines = [json.loads(line) for line in EXPORT.splitlines()]
    functools.reduce(operator.getitem, place[:-1], lines)[place[-1]] = value
    damaged = io.BytesIO("\n".join(map(json.dumps, lines)).encode())
    with contextlib.suppress(Undo), database.transaction(store, write=True) as tx:
        try:
            archive.import_(tx, damaged)
        except Invalid as refusal:
            assert str(refusal).startswith("line ")
        else:
            again = [next(iter(json.loads(line))) for line in archive.export(tx)]
            for kind in ("session", "run", "entry", "event", "decision"):
                assert again.count(kind) == sum(kind in line for line in lines)
        raise Undo
