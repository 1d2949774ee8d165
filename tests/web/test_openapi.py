"""The OpenAPI document. `tests/web/test_access.py` holds each route's answers to it."""

from sayso.web import openapi
from sayso.web.app import create_app
from sayso.web.router import Routes

CONSOLE = ("sayso.web.page", "sayso.web.console")


async def test_every_route_is_documented(world):
    await world.start()
    app = create_app(world.engine, "token")
    declared = {
        f"{routes.name}.{name}"
        for routes in app.blueprints.values()
        if isinstance(routes, Routes)
        for name in routes.handlers
    }
    undeclared = [
        name
        for name, view in app.view_functions.items()
        if not (name in declared or view.__module__.startswith(CONSOLE) or name == "static")
    ]
    assert undeclared == [], "Add them to a `sayso.web.router.Routes`."
    operations = [op for path in openapi.document(app)["paths"].values() for op in path.values()]
    names = [operation["operationId"] for operation in operations]
    assert len(set(names)) == len(names)
    vague = [
        operation["operationId"]
        for operation in operations
        if not (operation["summary"] and operation["responses"]["200"]["content"])
    ]
    assert vague == [], "Give them a docstring, and a result such as `Envelope[Schema]`."
