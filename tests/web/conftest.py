import shutil

import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]


@pytest.fixture
async def page(world):
    """A tab that must end with no script error, no breach of the policy and no outside request."""
    from playwright.async_api import async_playwright  # `make test` does not install it.

    if not (executable := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("Chromium is not installed: none of its names is on PATH.")
    faults = []

    def on_console(message):
        # Tests provoke refused and broken requests, which the browser reports in these words.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith("http://127.0.0.1:"):
            faults.append(request.url)

    def on_response(response):
        if response.status == 404 or response.status >= 500:
            faults.append(response.url)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=executable, args=FLAGS)
        page = await browser.new_page()
        page.on("console", on_console)
        page.on("pageerror", faults.append)
        page.on("request", on_request)
        page.on("response", on_response)
        yield page
        await browser.close()
    assert faults == []
