"""Set-up that is the same for every gateway, done once for each test process.

The real set-up runs the first time, and later gateways reuse its result. No result holds anything
that a test wrote. Two costs that no test needs are cut as well. None of this applies to a gateway
in a process of its own, so the tests that start one cover the whole start as a user runs it.
"""

import asyncio
import copy
import functools
import importlib.metadata
import os
import ssl
import sys
import types

import aiogram.client.session.aiohttp
import certifi
import sqlalchemy as sa
import uvicorn.server
from quart import Quart

from sayso.adapters.store import database
from sayso.adapters.tools.sandbox import selftest
from sayso.runtime.tools.typed import Arguments


def install(patch):
    """Share the set-up until `patch`, a `pytest.MonkeyPatch`, is undone."""
    _share_table_definitions(patch)
    _share_tool_schemas(patch)
    _share_routes(patch)
    _share_entry_points(patch)
    _share_sandbox_self_test(patch)
    _skip_public_certificates(patch)
    _shorten_pauses_at_shutdown(patch)


def _replace_everywhere(patch, home, name, replacement):
    """Replace a function in its own module, and in each Sayso module that has imported it."""
    original = getattr(home, name)
    ours = [module for path, module in sys.modules.items() if path.startswith("sayso.")]
    for module in {home, *ours}:
        if vars(module).get(name) is original:
            patch.setattr(module, name, replacement)


def _share_table_definitions(patch):
    """Record the SQL that creates the first database, and run that SQL for each later one."""
    create, statements = database._create, []

    def create_from_record(connection):
        if statements:
            for statement in statements:
                database.driver(connection).execute(*statement)
            return
        seen = []

        @sa.event.listens_for(connection, "before_cursor_execute")
        def record(_connection, _cursor, text, parameters, *_):
            seen.append((text, parameters))

        create(connection)
        statements[:] = seen

    patch.setattr(database, "_create", create_from_record)


def _share_tool_schemas(patch):
    generate = functools.cache(Arguments.model_json_schema.__func__)

    def schema(model, **options):
        return copy.deepcopy(generate(model, **options))

    patch.setattr(Arguments, "model_json_schema", classmethod(schema))


def _share_routes(patch):
    """Werkzeug compiles code for each route's rule. Applications share the rules, not the views."""
    rules = {}

    class SharedRule(Quart.url_rule_class):
        def bind(self, url_map, rebind=False):
            if self.map is None:
                super().bind(url_map, rebind)

    def rule(path, *, methods, **options):
        key = repr((path, sorted(methods), options))
        if key not in rules:
            rules[key] = SharedRule(path, methods=methods, **options)
        return rules[key]

    patch.setattr(Quart, "url_rule_class", staticmethod(rule))


def _skip_public_certificates(patch):
    """Each HTTP client would read every public root certificate, which no test's server has."""
    load, system = ssl.SSLContext.load_verify_locations, ssl.get_default_verify_paths()
    public = {certifi.where(), system.cafile, system.openssl_cafile} - {None}

    def load_unless_public(context, cafile=None, capath=None, cadata=None):
        if cafile not in public:
            load(context, cafile, capath, cadata)

    patch.setattr(ssl.SSLContext, "load_verify_locations", load_unless_public)


def _share_entry_points(patch):
    """A test that installs a plug-in adds a folder to `sys.path`, and then gets a real search."""
    search, usual_path = importlib.metadata.entry_points, list(sys.path)
    remembered = functools.cache(search)

    def entry_points(**selection):
        return (remembered if sys.path == usual_path else search)(**selection)

    _replace_everywhere(patch, importlib.metadata, "entry_points", entry_points)


def _share_sandbox_self_test(patch):
    """A test that changes `PATH` or the list of sandboxes gets a real self-test."""
    self_test = selftest.working_back_end
    remembered = functools.cache(self_test)

    def surroundings():
        return os.environ.get("PATH"), tuple(selftest.BACK_ENDS)

    usual = surroundings()

    def working_back_end():
        return remembered() if surroundings() == usual else self_test()

    _replace_everywhere(patch, selftest, "working_back_end", working_back_end)


def _shorten_pauses_at_shutdown(patch):
    """uvicorn pauses for up to 200 ms at shutdown, and aiogram for 250 ms. No setting helps."""
    hurried = types.SimpleNamespace(**vars(asyncio))
    hurried.sleep = lambda seconds: asyncio.sleep(seconds / 10)
    for module in (uvicorn.server, aiogram.client.session.aiohttp):
        patch.setattr(module, "asyncio", hurried)
