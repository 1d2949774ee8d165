"""Find Sayso's own words in its source."""

import ast
import calendar
import re
from pathlib import Path

from jinja2 import nodes

import sayso
from sayso.channels import catchup
from sayso.channels.menu import MENU
from sayso.runtime import cards, errors, plans
from sayso.web.page.render import templates

SOURCE = Path(sayso.__file__).parent
REFUSALS = {
    "ModelError",
    "Unfetchable",
    *(kind.__name__ for kind in errors.Refused.__subclasses__()),
}
# Only the CLI and other programs meet what these raise.
UNSEEN = {"archive.py", "client.py", "webhooks.py", "delegation.py"}
# What `tr` is given by way of a variable.
TABLED = {
    *(label for choices in cards.CHOICES.values() for label in choices.values()),
    *(
        text
        for table in (cards.GRANTS, cards.TITLES, cards.SETTLED, MENU)
        for text in table.values()
    ),
    *plans.MARKS,
    *("member", "approver", "admin", "removed", "no access", "paused", "skipped"),
    catchup.UNREAD,
}


def shape(message):
    return re.sub(r"{\w*}", "{}", message).removesuffix(".")


def in_scripts():
    text = "".join(file.read_text() for file in sorted(SOURCE.glob("web/static/*.js")))
    return set(re.findall(r'\btr\(\s*"([^"]+)"', text))


def in_templates():
    trees = [templates.parse(file.read_text()) for file in SOURCE.glob("web/templates/**/*.html")]
    calls = (call for tree in trees for call in tree.find_all(nodes.Call))
    given = (call.args[0] for call in calls if getattr(call.node, "name", "") == "tr")
    return {text.value for text in given if isinstance(text, nodes.Const)}


def in_python():
    """What `tr` is given; the shape of every string; and of every refusal that people meet."""
    literals, refusals = set(TABLED), set()
    strings = {f"{day} {{}}" for day in calendar.day_name}  # `strftime` writes these.
    for file in SOURCE.rglob("*.py"):
        met = file.relative_to(SOURCE).parts[0] in ("runtime", "channels")
        for node in ast.walk(ast.parse(file.read_text())):
            strings.add(_shape(node))
            if isinstance(node, ast.Call) and node.args:
                name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                if name == "tr" and isinstance(node.args[0], ast.Constant):
                    literals.add(node.args[0].value)
                elif name in REFUSALS and met and file.name not in UNSEEN:
                    refusals.add(_shape(node.args[0]))
    return literals, strings, refusals - {None, "{}"}


def _shape(node):
    if isinstance(node, ast.JoinedStr):
        return shape("".join(p.value if isinstance(p, ast.Constant) else "{}" for p in node.values))
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return shape(node.value).removeprefix(". ")
    return None
