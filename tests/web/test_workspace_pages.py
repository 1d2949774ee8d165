"""A card with a large diff, and an agent's list of workspaces, in a real browser."""

from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from tests.fakes.model import call
from tests.support.browser import button, enter, say


def file_diff(path, lines):
    header = (
        f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1,{lines} @@\n-old\n"
    )
    return header + "".join(f"+{path} line {number}\n" for number in range(lines))


async def test_a_card_opens_with_its_summary_and_lists_the_files_of_a_large_diff(world, page):
    await enter(world, page)
    world.model.on("go", call("write_file", path="a.txt", content="only once"), "done")
    await say(page, "go")
    card = page.locator(".card")
    await expect(card.locator(".summary")).to_contain_text("a.txt")
    assert (await card.inner_text()).count("only once") == 1

    diff = file_diff("src/<b>.py", 3) + file_diff("uv.lock", 5000)
    diff += "diff --git a/run.sh b/run.sh\nold mode 100644\nnew mode 100755\n"
    larger = {"diff": diff, "summary": "Apply 3 files to shop.", "contained": True}
    await world.engine.write(lambda work: work.tx.decisions.update({}, **larger))
    await page.reload()
    await expect(card.locator("summary code")).to_have_text(["src/<b>.py", "uv.lock", "run.sh"])
    await expect(card.get_by_text("new mode 100755")).to_be_visible()
    await expect(button(page, "Allow for this task")).to_be_visible()
    assert (await Axe().run(page)).violations_count == 0
    await expect(last_line := card.get_by_text("uv.lock line 4999")).to_be_hidden()
    await card.get_by_text("Show the remaining lines").click()
    await expect(last_line).to_be_visible()


async def test_an_admin_ticks_the_workspaces_of_an_agent(world, page):
    for name in ("shop", "docs"):
        (world.folder / name).mkdir()
    named = {"shop": {"path": "shop", "mode": "copy"}, "docs": {"path": "docs"}}
    await enter(world, page, workspaces=named)
    await page.goto(f"{world.api.url}/console/agents/1")
    await page.get_by_role("checkbox", name="shop A private copy").check()
    await button(page, "Save").click()
    await expect(page.locator(".done:visible")).to_be_visible()
    assert (await world.api.data("GET", "/api/v1/agents/1"))["workspaces"] == ["shop"]
    assert (await Axe().run(page)).violations_count == 0
