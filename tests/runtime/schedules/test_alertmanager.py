"""The incident of docs/on-call.md, with a real Alertmanager and a simulated Slack."""

import contextlib

import pytest

from tests.fakes.model import Reply, call, texts
from tests.support.alertmanager import Alertmanager
from tests.support.alerts import Hook
from tests.support.servers import Missing

pytestmark = pytest.mark.extended

PROMPT = "Triage this alert. Find the cause, and propose one command that fixes it."
COMMAND = "echo ran >> restarted"


class Incident:
    """The steps of the guide. Each test takes the steps that it needs."""

    def __init__(self, world, im, stack):
        self.world, self.im, self.chat, self._stack = world, im, im.group(), stack

    async def set_up(self, **settings):
        api = await self.world.start(**settings)
        self.hook = await Hook.create(api, PROMPT, chat=f"slack:{self.chat}", groupBy="groupKey")
        server = Alertmanager(self.hook.url, self.hook.secret)
        try:
            self.alertmanager = self._stack.enter_context(server)
        except Missing as missing:
            pytest.skip(str(missing))

    async def fire(self, name="DatabaseDown", summary="db-1 refuses connections", **options):
        """Returns the message that shows the alert."""
        labels = {"instance": "db-1", "severity": "critical"}
        await self.alertmanager.fire(self.world.api.http, name, summary, **labels, **options)
        heading = f"Resolved: {name}" if options.get("resolved") else name
        return await self.im.wait_for(lambda post: heading in post.text, self.chat)

    async def in_thread(self, alert, fits):
        return await self.im.wait_for(lambda post: post.thread == alert.id and fits(post))


@pytest.fixture
async def incident(world):
    with contextlib.ExitStack() as stack:
        yield Incident(world, await world.platform("slack"), stack)


async def test_an_alert_is_handled_in_its_thread_from_firing_to_resolved(world, incident):
    im = incident.im
    rule = {"tool": "shell", "action": "ask", "approvers": [f"slack:{im.member}"]}
    await incident.set_up(guard=[rule])

    restart = (call("shell", command=COMMAND), "I restarted the database.")
    world.model.on(PROMPT, *restart)
    alert = await incident.fire()
    assert alert.thread is None
    assert "db-1 refuses connections" in alert.text and "severity=critical" in alert.text
    card = await incident.in_thread(alert, lambda post: "Approve" in post.buttons)
    assert COMMAND in card.text

    # Another alert does not wait for that card.
    world.model.on(PROMPT, "It is only logs.")
    other = await incident.fire("DiskFilling", "The disk is 91% full")
    await incident.in_thread(other, lambda post: "only logs" in post.text)

    world.model.on(PROMPT, *restart)
    await im.click(im.member, card, "Approve")
    await incident.in_thread(alert, lambda post: "I restarted" in post.text)
    assert world.marks("restarted") == 1

    world.model.on(PROMPT, "The database is back.")
    assert (await incident.fire(resolved=True)).thread == alert.id
    await incident.in_thread(alert, lambda post: "is back" in post.text)


async def test_the_request_escalates_and_the_second_approver_edits_it(world, incident):
    im = incident.im
    asleep, awake = im.members[:2]
    rule = {"tool": "shell", "action": "ask", "approvers": [f"slack:{asleep}"], "remind": "100ms"}
    await incident.set_up(guard=[rule | {"escalate": {"after": "300ms", "to": [f"slack:{awake}"]}}])
    world.model.on(PROMPT, call("shell", command=COMMAND), "I restarted the database.")
    world.model.intercept = lambda request: texts(request, "tool") and Reply("It is restarted.")
    alert = await incident.fire()
    copy = await im.wait_for(lambda post: "Approve" in post.buttons, awake)
    assert "DatabaseDown" in copy.text

    await world.start()
    await im.connected()
    await im.click(awake, copy, "Edit")
    await im.submit(im.forms[awake], command="echo ran >> reloaded")
    edited = await incident.in_thread(alert, lambda p: "Edited by" in p.text and p.buttons)
    await im.click(awake, edited, "Approve")
    await incident.in_thread(alert, lambda post: "It is restarted" in post.text)
    assert (world.marks("restarted"), world.marks("reloaded")) == (0, 1)
    assert ">> reloaded" in str(world.model.requests[-1])
