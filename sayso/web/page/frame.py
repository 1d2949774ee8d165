"""What every page shares: its language and theme, the navigation, and the page for an error."""

import asyncio

from quart import Response, request

from sayso.runtime.core import i18n
from sayso.runtime.core.values import Json, Person
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import lookup, overview
from sayso.web import auth
from sayso.web.http import engine
from sayso.web.page.render import templates

MAX_COUNTED = 100


def language() -> str:
    """The one chosen in this browser, or else the one that the browser asks for."""
    chosen = request.cookies.get("sayso_language", "")
    asked = (tag[:2].lower() for tag in request.accept_languages.values())
    return next((code for code in (chosen, *asked) if code in i18n.LANGUAGES), "en")


async def speak_to_the_page() -> None:
    """The page's own calls are refused in its language. Any other client gets English."""
    if auth.PAGE_HEADER in request.headers:
        i18n.language.set(language())


def waiting(tx: Tx, viewer: Person) -> int:
    return len(lookup.decisions(tx, viewer, "pending", limit=MAX_COUNTED))


async def show(template: str, **values: object) -> Response:
    viewer, authenticated = auth.caller(), auth.authenticated()

    def read(tx: Tx) -> Json:
        tenants = overview.tenants(tx, authenticated) | {viewer.tenant}
        return {"viewer": viewer, "waiting": waiting(tx, viewer), "tenants": sorted(tenants)}

    values |= await engine().read(read)
    return Response(await asyncio.to_thread(_render, template, values))


def wants_page() -> bool:
    """Whether an error should be a page. So it is for a mistyped address in a browser, too."""
    unknown = request.endpoint is None and request.headers.get("Sec-Fetch-Dest") == "document"
    return unknown or auth.is_page()


def notice(status: int, text: str, *, used_link: bool = False) -> Response:
    values = {"status": status, "text": text, "used_link": used_link}
    return Response(_render("notice.html", values), status)


def _render(template: str, values: Json) -> str:
    theme = request.cookies.get("sayso_theme")
    with i18n.use_language(code := language()):
        return templates.get_template(template).render(
            language=code,
            theme=theme if theme in ("light", "dark") else "",
            script_words=i18n.catalogue(code, "scripts"),
            path=request.path,
            query=request.args.to_dict(),
            **values,
        )
