"""What a person does with a Connect link."""

import html
import re

import aiohttp

from tests.fakes.model import call, texts

CONNECT, WHOAMI = call("tickets__connect_account"), call("tickets__whoami")
LINK = re.compile(r"http://127\.0\.0\.1:\d+/connect/[0-9a-f]{24}-[0-9a-f]{40}")


class Browser:
    """A browser without a screen. Each method returns the status and the text of the last page."""

    async def __aenter__(self):
        self.http = aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    async def open(self, url, form=None, **options):
        method = "GET" if form is None else "POST"
        async with self.http.request(method, url, data=form, **options) as response:
            return response.status, html.unescape(await response.text())

    async def confirm(self, link):
        """Confirm the link's page, and return the address of the service's sign-in page."""
        status, page = await self.open(link)
        assert status == 200, page
        status, page = await self.open(link, {"proof": re.search('value="(\\w+)"', page)[1]})
        assert status == 200, page
        return re.search('<a href="([^"]+)"', page)[1]

    async def sign_in(self, link, user):
        return await self.open(await self.confirm(link), {"user": user})


async def link_of(api):
    [connection] = await api.data("GET", "/api/v1/connections")
    return connection["link"]


async def sign_in(link, user):
    async with Browser() as browser:
        status, page = await browser.sign_in(link, user)
    assert status == 200, page


async def connect(world, api, user):
    """Connect the API's caller to this account of the ticket system."""
    world.model.on("connect", CONNECT, "Connected.")
    run = await api.chat("connect")
    await sign_in(await link_of(api), user)
    await api.reaches(run, "COMPLETED")


def last_result(world):
    return texts(world.model.requests[-1], "tool")[-1]


def offered(world):
    """The ticket system's tools in the latest model request."""
    names = (tool["function"]["name"] for tool in world.model.requests[-1]["tools"])
    return sorted(name.removeprefix("tickets__") for name in names if "__" in name)
