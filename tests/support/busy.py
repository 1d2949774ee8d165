"""A gateway with one of everything, so that every page of the console has something to show."""

import sys

from sayso.runtime.values import Address
from tests.fakes import mcp
from tests.fakes.model import Reply, call, delta
from tests.support.api import eventually
from tests.support.team import client
from tests.support.world import allow

SKILL = "---\nname: release-notes\ndescription: Write release notes from a git log.\n---\nBe brief."
THOUGHT = "They want the state of the build, which the notes hold."


async def busy(world):
    """Starts it. Returns the platform, and the ids that pages are named by."""
    im = await world.platform("telegram")
    for name, text in [("release-notes", SKILL), ("broken", "---\nname: [\n---\n")]:
        (folder := world.folder / "skills" / name).mkdir(parents=True)
        (folder / "SKILL.md").write_text(text)
    priced = world.model.settings | {"price": {"input": 3, "output": 15}}
    quorum = {"tool": "shell", "match": {"command": "kubectl *"}, "action": "ask", "quorum": 2}
    api = await world.start(
        models={"default": priced | {"fallback": "spare"}, "spare": priced | {"name": "small"}},
        skills_dir="skills",
        mcp={
            "desk": {"command": sys.executable, "args": ["-IS", mcp.__file__]},
            "tickets": {"command": "no-such-server"},
        },
        guard=[allow("shell", command="uname"), quorum],
    )
    await client(world, "grace", "approver")
    await api.data("POST", "/api/v1/agents", {"name": "planner", "agentType": "domain_expert"})
    document = "/api/v1/agents/1/knowledge/documents/deploys.md"
    await api.data("PUT", document, data=b"# When to deploy\nOn any day but Fridays.")
    weekly = {"prompt": "Summarise the week's commits", "cron": "0 9 * * mon"}
    schedule = await api.data("POST", "/api/v1/schedules", weekly)

    answer = delta("stop", content="The build is **green**, and the notes are saved.")
    world.model.on(
        "Check the build and take notes",
        Reply("Let me look.", [("shell", {"command": "uname"}), ("list_files", {})], tokens=1800),
        call("write_file", path="notes.md", content="# Build\nGreen\n"),
        Reply(raw=[delta(reasoning_content=THOUGHT), answer]),
    )
    run = await api.chat("Check the build and take notes")
    await api.decide(run, grant="always")
    await api.reaches(run, "COMPLETED")
    world.model.on("I prefer tea", call("remember", fact="Prefers tea"), "Noted.")
    await api.chat("I prefer tea")
    world.model.on("This will fail", Reply("No such key", status=401))
    await api.chat("This will fail")
    world.model.on("Mark it red", call("edit_file", path="notes.md", old="Green", new="Red"), "Ok")
    await api.chat("Mark it red", run)
    world.model.on("Restart the API", call("shell", command="kubectl rollout restart api"), "Ok")
    await im.say(im.member, "Restart the API")
    await im.say(im.stranger, "Hello?")
    await eventually(lambda: len(world.rows("SELECT 1 FROM decisions, pairings")) == 3)
    [asked] = [one for one in await api.pending() if one["quorum"] == 2]
    await api.decide(asked)
    await world.engine.write(lambda work: work.post(Address("gone", "1"), "The weekly report"))
    world.rows("UPDATE outbox SET status = 'dead', error = 'Blocked' WHERE lane LIKE 'gone/%'")
    [[seq]] = world.rows(
        f"SELECT max(seq) FROM events WHERE type = 'model_call' AND run_id = '{run['runId']}'"
    )
    ids = {"run": run["runId"], "session": run["sessionId"], "schedule": schedule["scheduleId"]}
    return im, ids | {"call": seq}


PAGES = [
    "/",
    "/?session={session}",
    "/console/approvals",
    "/console/conversations",
    "/console/search?q=build",
    "/console/runs",
    "/console/runs/{run}",
    "/console/runs/{run}/calls/{call}",
    "/console/schedules",
    "/console/schedules/{schedule}",
    "/console/agents",
    "/console/agents/new",
    "/console/agents/2",
    "/console/models",
    "/console/tools",
    "/console/skills",
    "/console/knowledge?q=fridays",
    "/console/connections",
    "/console/people",
    "/console/tokens",
    "/console/grants",
    "/console/memory",
    "/console/audit",
    "/console/usage",
]
