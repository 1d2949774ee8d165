"""The frame around every page: its language, theme and navigation. Also the error page."""

import asyncio
from urllib.parse import urlencode

from quart import Response, request

from sayso.runtime.core import i18n
from sayso.runtime.core.values import OPERATOR, Json
from sayso.runtime.ports import single_sign_on
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import approvals, overview
from sayso.web import auth
from sayso.web.http import engine
from sayso.web.page.render import templates


def language() -> str:
    """Return the language that was chosen in this browser, or else the browser's preference."""
    chosen = request.cookies.get("sayso_language", "")
    asked = (tag[:2].lower() for tag in request.accept_languages.values())
    return next((code for code in (chosen, *asked) if code in i18n.LANGUAGES), "en")


async def set_language() -> None:
    """Translate errors for requests from the console's scripts. Other clients get English."""
    if auth.PAGE_HEADER in request.headers:
        i18n.language.set(language())


async def show(template: str, **values: object) -> Response:
    """Render a page's template, with the values that the navigation needs."""
    viewer, authenticated = auth.caller(), auth.authenticated()

    def read(tx: Tx) -> Json:
        tenants = overview.tenants(tx, authenticated) | {viewer.tenant}
        waiting = approvals.count_awaiting(tx, viewer)
        return {"viewer": viewer, "waiting": waiting, "tenants": sorted(tenants)}

    values |= await engine().read(read) | {"operator": authenticated == OPERATOR}
    return Response(await asyncio.to_thread(_render, template, values))


def wants_page() -> bool:
    """Return whether an error should be an HTML page, as for a page or a mistyped address."""
    unknown = request.endpoint is None and request.headers.get("Sec-Fetch-Dest") == "document"
    return unknown or auth.is_page()


def notice(
    status: int, text: str, *, used_link: bool = False, sso_failed: bool = False
) -> Response:
    """Render the error page, which is the sign-in page if the status is 401."""
    values = {"status": status, "text": text, "used_link": used_link, "sso_failed": sso_failed}
    values["sso_link"] = None
    if sso := engine().config.single_sign_on:
        # The link is absolute, because the provider returns to that host, and needs its cookie.
        back = urlencode({"next": request.full_path.rstrip("?")})
        values["sso_link"] = f"{sso.gateway_url}{single_sign_on.PATH}?{back}"
    return Response(_render("notice.html", values), status)


def plain(template: str, status: int = 200, /, **values: object) -> Response:
    """Render a page that has no navigation, for someone who need not be signed in."""
    return Response(_render(template, values), status)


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
