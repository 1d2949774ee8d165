"""Schedules in the console, and the routes that its pages use."""

import asyncio
import re
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from sayso.adapters.cron import CronCalendar
from sayso.runtime.schedules import weekly
from tests.fakes.model import Reply
from tests.support.browser import button, enter
from tests.support.team import client
from tests.web.test_console_page import expect_fault, field, follow

SCHEDULES = "/api/v1/schedules"
TASK = "What should the agent do?"


async def live_in(page, zone):
    session = await page.context.new_cdp_session(page)
    await session.send("Emulation.setTimezoneOverride", {"timezoneId": zone})


@pytest.mark.parametrize(
    "days", ["*", "0", "7", "1-5", "0-6", "0-2", "fri-sun", "5-0", "SUN-tue", "sun-sun", "6,0,wed"]
)
def test_a_cron_line_that_is_shown_as_days_and_a_time_means_just_that(days):
    def times(cron):
        return list(islice(CronCalendar("UTC").times(cron, ZoneInfo("UTC"), 2e9), 8))

    shown = weekly.from_cron(line := f"5 7 * * {days}")
    assert shown.time == "07:05" and times(weekly.to_cron(shown.time, shown.days)) == times(line)


@pytest.mark.parametrize("line", ["0 9 1 * *", "*/5 9 * * *", "0 9 * * */2", "0 9,17 * * *", None])
def test_any_other_cron_line_is_not_put_into_words(line):
    assert weekly.from_cron(line) is None


async def test_a_preview_stores_nothing_and_a_fault_names_its_field(world):
    api = await world.start()
    times = {"time": "7:30", "weekdays": ["fri", "mon"], "timezone": "Asia/Tokyo"}
    preview = await api.data("POST", f"{SCHEDULES}/preview", times)
    assert (preview["cron"], await api.data("GET", SCHEDULES)) == ("30 7 * * mon,fri", [])
    made = await api.data("POST", SCHEDULES, times | {"prompt": "Report"})
    assert made["nextRuns"] == preview["nextRuns"] and made["nextRuns"][0].endswith(
        "07:30:00+09:00"
    )
    for body, at_fault in [
        ({"time": "24:00"}, "time"),
        ({"weekdays": ["mon"]}, "time"),
        ({"time": "09:00", "weekdays": []}, "weekdays"),
        ({"time": "09:00", "cron": "@daily"}, "cron"),
        ({"time": "09:00", "prompt": " "}, "prompt"),
    ]:
        refusal = await api.ask("POST", SCHEDULES, {"prompt": "Report"} | body)
        assert (refusal["code"], refusal["data"]) == (400, {"field": at_fault})


async def test_a_webhooks_address_is_at_the_public_url(world):
    api = await world.start(server={"public_url": "https://bots.example/sayso/"})
    made = await api.data("POST", SCHEDULES, {"prompt": "Triage", "webhook": True})
    assert made["webhookUrl"] == "https://bots.example/sayso" + made["webhookPath"]


async def test_a_weekly_schedule_is_made_in_the_browsers_zone_edited_and_run(world, page):
    await live_in(page, "Asia/Tokyo")
    await enter(world, page)
    await follow(page, "Schedules")
    await page.get_by_text("New schedule").click()
    await field(page, TASK).fill("Report")
    await field(page, "When").select_option("weekly")
    await field(page, "Time of day").fill("07:30")
    await field(page, "Monday").uncheck()
    await button(page, "Make the schedule").click()
    await expect(page.locator(".fault")).to_have_text("Choose at least one day.")
    await field(page, "Friday").check()
    await expect(page.locator(".fault")).to_have_count(0)
    await expect(page.locator("#preview li")).to_have_text([re.compile(r"^Fri, .*7:30\sAM$")] * 3)
    await button(page, "Make the schedule").click()
    await expect(page.locator("#schedules")).to_contain_text("Every Friday at 07:30 Asia/Tokyo")
    await expect(page.locator("#schedules")).to_contain_text("assistant")
    await expect(field(page, "Time zone")).to_have_value("Asia/Tokyo")

    await follow(page, "Open its page")
    [made] = await world.api.data("GET", SCHEDULES)
    path = f"{SCHEDULES}/{made['scheduleId']}"
    await page.get_by_text("Edit", exact=True).click()
    await field(page, "Time zone").fill("Mars")
    await button(page, "Save").click()
    await expect_fault(field(page, "Time zone"), "Mars", "no time zone")
    await field(page, "Time zone").fill("UTC")
    await expect(page.locator("#preview li").first).to_contain_text(re.compile(r"4:30\sPM for you"))
    await world.api.data("PUT", path, {"prompt": "Summary"})
    await button(page, "Save").click()
    await expect(page.locator("#facts")).to_contain_text(
        re.compile(r"Summary.*Friday at 07:30\s+UTC", re.S)
    )
    await expect(field(page, TASK)).to_have_value("Summary")
    await button(page, "Run now").click()
    await expect(page.locator("#occurrences .tag")).to_have_text("Completed")


async def test_a_new_task_leaves_the_times_as_they_were_written(world, page):
    await enter(world, page)
    for times in ({"cron": "0 9 * * 1-5"}, {"inSeconds": 9999.5}):
        made = await world.api.data("POST", SCHEDULES, {"prompt": "Old"} | times)
        await page.goto(f"{world.api.url}/console/schedules/{made['scheduleId']}")
        await page.get_by_text("Edit", exact=True).click()
        await field(page, TASK).fill("New")
        await button(page, "Save").click()
        await expect(page.locator("h1")).to_have_text("Schedules New")
        now = await world.api.data("GET", f"{SCHEDULES}/{made['scheduleId']}")
        assert (now["cron"], now["at"]) == (made["cron"], made["at"])


async def test_a_failed_run_shows_as_failed_and_only_its_creator_can_edit(world, page):
    await enter(world, page)
    ada = await client(world, "ada")
    world.model.on("Doomed", Reply("No credit", status=402))
    made = await ada.data("POST", SCHEDULES, {"prompt": "Doomed", "inSeconds": 0.1})
    await follow(page, "Schedules")
    await expect(page.locator("#schedules .tag")).to_have_text(["Failed"])
    await follow(page, "Doomed")
    await expect(page.locator("#occurrences")).to_contain_text(
        re.compile("Failed.*No credit", re.S)
    )
    await expect(page.locator("main")).not_to_contain_text(re.compile("Completed|Edit"))
    [past] = (await ada.data("GET", f"{SCHEDULES}/{made['scheduleId']}"))["occurrences"]
    assert past["status"] == "FAILED" and "No credit" in past["error"]


async def test_a_webhooks_example_call_works_with_a_renewed_secret_only(world, page):
    async def deliver(secret):
        shell = await asyncio.create_subprocess_shell(
            await page.locator("#example").text_content() + " --silent --noproxy '*'",
            env={"SECRET": secret, "PATH": "/usr/bin:/bin"},
            stdout=asyncio.subprocess.PIPE,
        )
        return (await shell.communicate())[0].decode()

    await enter(world, page)
    page.on("dialog", lambda dialog: dialog.accept())
    await follow(page, "Schedules")
    await page.get_by_text("New schedule").click()
    await field(page, TASK).fill("Triage")
    await field(page, "When").select_option("webhook")
    await button(page, "Make the schedule").click()
    old = await page.locator("[data-show=secret]:visible").text_content()
    address = await page.locator("[data-show=webhookUrl]").text_content()
    await follow(page, "Open its page")
    await expect(page.locator("#address")).to_have_text(address)
    await button(page, "Renew the secret").click()
    new = await page.locator("[data-show=secret]:visible").text_content()
    assert '"code":401' in await deliver(old) and '"code":200' in await deliver(new)
    await button(page, "Send a test").click()
    await expect(page.locator("#occurrences .tag")).to_have_text(["Completed"] * 2)


async def test_a_named_chat_can_be_cleared(world, page):
    im = await world.platform("telegram")
    await enter(world, page)
    api, body = world.api, {"prompt": "Report", "cron": "0 9 1 1 *"}
    made = await api.data("POST", SCHEDULES, body | {"chat": f"telegram:{im.group()}"})
    path = f"{SCHEDULES}/{made['scheduleId']}"
    in_chat = await api.reaches(await api.data("POST", f"{path}/run"), "COMPLETED")
    await page.goto(f"{api.url}/console/schedules/{made['scheduleId']}")
    await page.get_by_text("Edit", exact=True).click()
    await field(page, "Answer in a chat").fill("")
    await button(page, "Save").click()
    await expect(page.locator("#facts")).to_contain_text("The console, under Chat")
    await world.all_sent()
    posts = len(im.messages())
    run = await api.reaches(await api.data("POST", f"{path}/run"), "COMPLETED")
    await world.all_sent()
    own, _ = await api.data("GET", "/api/v1/sessions")
    assert (
        own["sessionId"] == run["sessionId"] != in_chat["sessionId"] and own["owner"] == "web:admin"
    )
    assert len(im.messages()) == posts


async def test_a_schedules_conversation_is_listed_only_once_it_has_a_run(world):
    api = await world.start()
    await api.data("POST", SCHEDULES, {"prompt": "Triage", "webhook": True})
    made = await api.data("POST", SCHEDULES, {"prompt": "Report", "cron": "0 9 1 1 *"})
    assert await api.data("GET", "/api/v1/sessions") == []
    await api.data("POST", f"{SCHEDULES}/{made['scheduleId']}/run")
    [listed] = await api.data("GET", "/api/v1/sessions")
    assert (listed["sessionId"], listed["title"]) == (made["sessionId"], "Report")
