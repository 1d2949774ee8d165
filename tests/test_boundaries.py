"""`channels` and `web` use the runtime's commands and queries, and never the store's tables."""

import ast
from pathlib import Path
from typing import get_origin, get_type_hints

import pytest

import sayso
from sayso.runtime.ports import store

SOURCE = Path(sayso.__file__).parent
TABLES = {
    name
    for name, kind in get_type_hints(store.Tx).items()
    if store.Rows in (get_origin(kind) or kind).__mro__
}
CONDITIONS = {"Above", "Below", "Between", "Containing"}


def transaction_names(tree):
    """Return the variable names that a module gives to a `Tx`."""
    names = {"tx"}
    for node in ast.walk(tree):
        match node:
            case ast.arg(arg=name, annotation=ast.Name(id="Tx") | ast.Attribute(attr="Tx")):
                names.add(name)
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Attribute(attr="tx")):
                names.add(name)
            case ast.Call(
                func=ast.Attribute(attr="read" | "read_audit"), args=[ast.Lambda() as job, *_]
            ):
                names.update(argument.arg for argument in job.args.args[:1])
    return names


def table_accesses(source):
    """Return the line and the code of each access to a table of a `Tx`."""
    tree = ast.parse(source)
    names, found = transaction_names(tree), []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=table) if table in TABLES:
                pass
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, *_]):
                pass
            case _:
                continue
        if getattr(owner, "id", None) in names or getattr(owner, "attr", None) in ("tx", "_tx"):
            found.append(f"{node.lineno}: {ast.unparse(node)}")
    return found


def condition_imports(source):
    return [
        f"{node.lineno}: {alias.name}"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module == store.__name__
        for alias in node.names
        if alias.name in CONDITIONS
    ]


def search(package, find):
    files = sorted((SOURCE / package).rglob("*.py"))
    assert files
    return [
        f"{file.relative_to(SOURCE)}:{line}" for file in files for line in find(file.read_text())
    ]


@pytest.mark.parametrize("package", ["channels", "web"])
def test_no_module_accesses_a_table(package):
    assert search(package, table_accesses) == []


def test_no_channel_imports_a_query_condition():
    assert all(hasattr(store, name) for name in CONDITIONS)
    assert search("channels", condition_imports) == []


@pytest.mark.parametrize(
    ("source", "is_access"),
    [
        ("tx.runs.get(id=1)", True),
        ("rows = work.tx.spending", True),
        ("engine.read(lambda t: t.outbox.find())", True),
        ("def job(t: Tx): return t.places", True),
        ("t = work.tx; t.inbox.count()", True),
        ("getattr(tx, name)", True),
        ("work.tx.after_commit(wake)", False),
        ("request.files.get('file')", False),
    ],
)
def test_the_search_recognises_a_table_access(source, is_access):
    assert bool(table_accesses(source)) == is_access
