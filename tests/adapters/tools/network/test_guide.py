"""The job in `docs/network.md`: install, fix, and push after a crash and two approvals."""

import base64
import os
import sys

from tests.fakes.model import call, texts
from tests.fakes.site import TOKEN
from tests.support.projects import REAL_WORK, TOOLS, git, sh, write

pytestmark = REAL_WORK
SHOP = {
    "cart.py": "def total(prices, discount):\n    return sum(prices) - discount\n",
    "test_cart.py": (
        "import unittest\nfrom cart import total\n\n\nclass Cart(unittest.TestCase):\n"
        "    def test_discount(self):\n        self.assertEqual(total([150, 50], 10), 180)\n"
    ),
    ".gitignore": ".venv/\n__pycache__/\n",
}
FIXED = "import percent\ndef total(prices, off):\n    return percent.off(sum(prices), off)\n"


async def test_a_fix_is_pushed_with_a_token_that_the_model_never_saw(world, serve):
    packages, forge = await serve(secure=True), await serve(secure=True)
    forge.push_token = f"Basic {base64.b64encode(f'sayso:{TOKEN}'.encode()).decode()}"
    remote, slack = forge.repository("shop.git"), await world.platform("slack")
    write(real := world.folder / "shop", SHOP)
    for words in ("init -q -b main", "add .", "commit -qm Shop", f"push -q {remote} main"):
        git(real, *words.split())
    git(real, "remote", "add", "origin", f"{forge.url}/git/shop.git")
    ann, bob, asker = slack.members[:3]
    shop = {"path": str(real), "mode": "copy", "first_agent": True}
    shop["toolchains"] = [str(TOOLS), sys.base_prefix]
    shop["env"] = {"UV_DEFAULT_INDEX": f"{packages.url}/simple/"}
    rule = {"tool": "*", "match": {"credentials": "git"}, "action": "ask", "quorum": 2}
    variables = {"SSL_CERT_FILE": os.environ["SSL_CERT_FILE"]}
    await world.spawn(
        variables=variables,
        shell={"hosts": [packages.host]},
        workspaces={"shop": shop},
        credentials={
            "git": {"url": f"{forge.url}/git/shop.git", "username": "sayso", "value": TOKEN}
        },
        guard=[rule | {"approvers": [f"slack:{ann}", f"slack:{bob}"]}],
    )
    world.model.on(
        job := "test_discount fails. Fix it with the percent package, and push a branch.",
        sh("uv venv -q && uv pip install percent"),
        call("write_file", path="cart.py", content=FIXED),
        sh(".venv/bin/python -m unittest && git commit -qam 'Take the discount as a percentage'"),
        sh("git push origin HEAD:refs/heads/fix-discount", credentials=["git"]),
        "Pushed fix-discount.",
    )
    await slack.say(asker, job, group=slack.group(), mention=True)
    card = await slack.wait_for(
        lambda post: "Approve" in post.buttons and post.chat == slack.group()
    )
    assert "credential git" in card.text and "has changed: cart.py" in card.text
    await slack.click(ann, card, "Approve")

    await world.spawn(variables=variables)
    await slack.connected()
    assert forge.seen == []
    await slack.click(bob, card, "Approve")
    await slack.wait_for(lambda post: "Pushed fix-discount." in post.text)
    assert git(remote, "show", "fix-discount:cart.py") == FIXED
    assert "[new branch]" in texts(world.model.requests[-1], "tool")[-1]
    everything = str(world.model.requests) + str(slack.messages()) + world.process.output
    assert TOKEN not in everything and forge.push_token[6:] not in everything
    kinds = [entry["kind"] for entry in world.audit_entries()]
    assert kinds[-8:] == "request vote vote settled execution credential credential result".split()
