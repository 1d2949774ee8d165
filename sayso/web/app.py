"""Builds the Quart application: its routes, security headers and error responses."""

import asyncio
import logging
from collections import defaultdict

from quart import Quart, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from sayso.runtime.core import errors
from sayso.runtime.core.i18n import translate
from sayso.runtime.engine import Engine
from sayso.web import auth, console, cors, openai_api, page
from sayso.web.api import (
    account,
    agents,
    changes,
    channels,
    chat,
    files,
    governance,
    knowledge,
    managed_settings,
    metrics,
    models,
    operations,
    people,
    runs,
    schedules,
    sessions,
    settings,
    tools,
)
from sayso.web.http import envelope, release_body_lock, upload_limit
from sayso.web.page import connect, frame, single_sign_on

log = logging.getLogger(__name__)

_ROUTES = (
    agents,
    models,
    managed_settings,
    changes,
    chat,
    sessions,
    openai_api,
    runs,
    files,
    tools,
    knowledge,
    schedules,
    settings,
    channels,
    people,
    account,
    governance,
    operations,
    metrics,
    page,
    connect,
    single_sign_on,
    console,
)
_STATUS: dict[type[Exception], int] = {
    errors.Invalid: 400,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Outdated: 412,
    errors.OverLimit: 429,
    errors.StoreUnavailable: 503,
    errors.RowLocked: 503,
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def create_app(engine: Engine, admin_token: str) -> Quart:
    app = Quart("sayso.web")
    app.config.update(ADMIN_TOKEN=admin_token, MAX_CONTENT_LENGTH=upload_limit(engine))
    app.extensions.update(engine=engine, body_locks=defaultdict(asyncio.Lock))
    for module in _ROUTES:
        app.register_blueprint(module.routes)
    app.before_request(frame.set_language)
    app.before_request(auth.authenticate)
    app.after_request(auth.end_stream_with_token)
    app.teardown_request(release_body_lock)
    cors.install(app)

    @app.after_request
    async def add_headers(response: Response) -> Response:
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @app.errorhandler(Exception)
    async def handle_error(error: Exception) -> Response:
        code, text = _status_and_message(error)
        text = translate(engine.config.secrets.mask(text))
        if frame.wants_page():
            return frame.notice(code, text)
        field = error.field if isinstance(error, errors.Refused) else None
        if openai_api.is_openai_request():
            response: Response = openai_api.failure(code, text)
        else:
            response = envelope({"field": field} if field else None, code, text)
        if code == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        if isinstance(error, MethodNotAllowed):
            response.allow.update(sorted(error.valid_methods or ()))
        return response

    return app


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, NotFound) and openai_api.is_openai_request():
        return 404, openai_api.no_route_message()
    if isinstance(error, HTTPException):
        return error.code or 400, error.description or error.name
    # For example, the file name is too long.
    if isinstance(error, OSError) and request.endpoint == "static":
        return 404, "There is no such file."
    if code := _STATUS.get(type(error)):
        return code, str(error)
    log.error("A request failed", exc_info=error)
    return 500, "Sayso itself failed. Its log says more."
