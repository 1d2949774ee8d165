"""The job in `docs/coding-agents.md`: a fix from Slack, a kill under its card, two approvals."""

from tests.fakes.inference import KEY
from tests.support.coding import bash, needs_real_agents, real
from tests.support.projects import REAL_WORK, git, write

pytestmark = [*REAL_WORK, needs_real_agents]
SHOP = {
    "cart.sh": "total() { echo $(($1 - $2)); }\n",
    "test_cart.sh": '. ./cart.sh\n[ "$(total 200 10)" = 180 ] || { echo FAILED; exit 1; }\n',
}
SLOW = 90


async def test_a_fix_is_applied_after_a_kill_and_two_approvals(world, inference):
    slack = await world.platform("slack", agent="claude")
    write(shop := world.folder / "shop", SHOP)
    for words in ("init -q -b main", "add .", "commit -qm Shop"):
        git(shop, *words.split())
    ann, bob, asker = slack.members[:3]
    two = {"action": "ask", "quorum": 2, "approvers": [f"slack:{ann}", f"slack:{bob}"]}
    settings = real("claude", inference, world)
    settings["coding_agents"]["claude"]["workspace"] = "shop"
    await world.spawn(
        **settings,
        workspaces={"shop": {"path": str(shop), "mode": "copy"}},
        guard=[
            {"tool": "shell", "match": {"command": "git commit*"}} | two,
            {"tool": "apply_changes"} | two,
        ],
    )
    cart = {"file_path": "/workspace/cart.sh"}
    commit = bash("git commit -qam 'Take the discount as a percentage'")
    inference.script(
        bash("sh test_cart.sh"),
        ("Read", cart),
        ("Edit", cart | {"old_string": "$1 - $2", "new_string": "$1 * (100 - $2) / 100"}),
        bash("sh test_cart.sh"),
        commit,
        commit,
        "The discount was taken as an amount. It is now a percentage, and the test passes.",
    )
    await slack.connected()
    await slack.say(
        asker, "test_cart.sh fails. Fix it, and commit.", group=slack.group(), mention=True
    )

    def card(words):
        def is_it(post):
            return "Approve" in post.buttons and post.chat == slack.group() and words in post.text

        return slack.wait_for(is_it, timeout=SLOW)

    asking = await card("git commit")
    await slack.click(ann, asking, "Approve")
    await world.spawn()
    await slack.connected()
    await slack.click(bob, asking, "Approve")

    applying = await card("(100 - $2)")
    assert "Add the branch sayso/" in applying.text
    assert (shop / "cart.sh").read_text() == SHOP["cart.sh"]
    for approver in (ann, bob):
        await slack.click(approver, applying, "Approve")
    await slack.wait_for(lambda post: "The changes are applied to the real folder." in post.text)
    assert "(100 - $2)" in (shop / "cart.sh").read_text()
    assert git(shop, "log", "--format=%s", "--branches=sayso/*").count("percentage") == 1
    assert "FAILED" in inference.last  # Its session from before the kill was resumed.
    assert KEY not in str(inference.requests) + str(slack.messages()) + world.process.output
    kinds = [entry["kind"] for entry in world.audit_entries()]
    first = "request vote vote settled execution execution result"  # The start is an execution too.
    assert kinds[-13:] == f"{first} request vote vote settled execution result".split()
