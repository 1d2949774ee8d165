"""The Continue button of the chat page, in a real browser."""

from playwright.async_api import expect

from tests.fakes.model import Reply, call, texts
from tests.support.browser import answers, button, enter, say
from tests.support.caching import may_call


async def test_a_run_at_its_limit_is_continued(world, page):
    def reply(request):
        if not may_call(request):
            return Reply("half done")
        return Reply("all done") if texts(request, "tool") else call("list_files")

    world.model.intercept = reply
    await enter(world, page)
    await world.api.data("PUT", "/api/v1/agents/1", {"maxIterations": 1})
    await say(page, "the job")
    await button(page, "Continue").click()
    await expect(answers(page)).to_have_text(["half done", "all done"])
    await expect(button(page, "Continue")).to_have_count(0)
