"""Strict stand-ins for the four search services, each under a path of its own."""

import html
from urllib.parse import quote

from aiohttp import web

KEY = "search-test-key-51c7d2"


class FakeSearch:
    def __init__(self):
        self.results: list[tuple[str, str, str]] = []  # Address, title, snippet.
        self.queries: list[str] = []
        self.answer: web.Response | None = None  # Sent once, in place of the usual one.

    async def __aenter__(self):
        @web.middleware
        async def scripted(request, handler):
            answer, self.answer = self.answer, None
            return await handler(request) if answer is None else answer

        app = web.Application(middlewares=[scripted])
        app.router.add_post("/duckduckgo/html/", self._duckduckgo)
        app.router.add_get("/searxng/search", self._searxng)
        app.router.add_get("/brave/res/v1/web/search", self._brave)
        app.router.add_post("/tavily/search", self._tavily)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def _listed(self, query, snippet, escape=str):
        self.queries.append(query)
        return [{"url": u, "title": escape(t), snippet: escape(s)} for u, t, s in self.results]

    async def _duckduckgo(self, request):
        query = (await request.post())["q"]
        if len(query) >= 500 or any(word.startswith("!") for word in query.split()):
            raise web.HTTPSeeOther("/elsewhere")
        rows = self._listed(query, "text", html.escape)
        for row in rows[::2]:  # It gives some addresses as they are, and wraps others.
            row["url"] = f"//duckduckgo.com/l/?uddg={quote(row['url'], safe='')}&rut=1f"
        advert = {"url": "https://duckduckgo.com/y.js?ad_domain=x", "title": "Buy", "text": "Now"}
        blocks = [
            f'<div class="result"><h2 class="result__title"><a rel="nofollow" class="result__a" '
            f'href="{html.escape(row["url"])}">{row["title"]}</a></h2>\n'
            f'<a class="result__url" href="#">shortened</a>\n'
            f'<a class="result__snippet" href="#"><b></b>{row["text"]}</a></div>'
            for row in [advert] * bool(rows) + rows
        ]
        page = "".join(blocks) or '<div class="no-results">No results.</div>'
        return web.Response(text=f'<div id="links">{page}</div>', content_type="text/html")

    async def _searxng(self, request):
        if request.query.get("format") != "json":
            return web.Response(text="<html>results</html>", content_type="text/html")
        results = self._listed(request.query["q"], "content")
        return web.json_response({"results": results, "answers": [], "unresponsive_engines": []})

    async def _brave(self, request):
        query = request.query["q"]
        if request.headers.get("X-Subscription-Token") != KEY:
            return web.json_response({"error": {"code": "SUBSCRIPTION_TOKEN_INVALID"}}, status=422)
        if len(query) > 400 or len(query.split()) > 50 or int(request.query["count"]) > 20:
            return web.json_response({"error": {"code": "VALIDATION"}}, status=422)
        plain = request.query.get("text_decorations") == "false"
        mark = html.escape if plain else lambda text: f"<strong>{html.escape(text)}</strong>"
        results = self._listed(query, "description", mark)
        found = {"web": {"results": results}} if results else {}
        return web.json_response({"type": "search"} | found)

    async def _tavily(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return web.json_response({"detail": {"error": "Unauthorized"}}, status=401)
        body = await request.json()
        if request.content_type != "application/json" or body["max_results"] > 20:
            return web.json_response({"detail": {"error": "Bad request"}}, status=400)
        return web.json_response({"results": self._listed(body["query"], "content")})
