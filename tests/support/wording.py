"""Find Sayso's own words in its source."""

import ast
import calendar
import functools
import re
from pathlib import Path

from jinja2 import nodes

import sayso
from sayso.channels.commands import MENU
from sayso.channels.inbound import catchup
from sayso.runtime.approvals import cards
from sayso.runtime.core import errors
from sayso.runtime.runs import plans
from sayso.web.page.render import templates

SOURCE = Path(sayso.__file__).parent
TEMPLATES = sorted(SOURCE.glob("web/templates/**/*.html"))
# A string given to one of these is stored or raised in English, and shown to a person later.
TELLING = {
    *("ModelError", "Unfetchable", "Unreadable", "cancel", "fail", "warn"),
    *(kind.__name__ for kind in errors.Refused.__subclasses__()),
}
# What these tell is for programs, models, the CLI or whoever sets Sayso up, and stays English.
ENGLISH = re.compile(
    r"api\.py|cli/|config/|testing/|adapters/(voice|models/embedded)/"
    r"|runtime/(history/archive|client|execution/delegation|schedules/webhooks)"
    r"|web/(auth|http|uploads|paging|completions|routes/(metrics|channels))"
)
ENGLISH_MESSAGES = ("Last-Event-ID ", "Send the file itself as the body", "Sayso is running on ")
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
    return re.sub(r"({\w*})+", "{}", message).removesuffix(".")


def in_scripts():
    text = "".join(file.read_text() for file in sorted(SOURCE.glob("web/static/*.js")))
    return set(re.findall(r'\btr\(\s*"([^"]+)"', text))


@functools.cache
def in_templates():
    trees = [templates.parse(file.read_text()) for file in TEMPLATES]
    calls = (call for tree in trees for call in tree.find_all(nodes.Call))
    given = (call.args[0] for call in calls if getattr(call.node, "name", "") == "tr")
    return {text.value for text in given if isinstance(text, nodes.Const)}


def bare_in_template(file):
    """Its words that pass `tr` by, outside of code."""
    html = re.sub(r"{{.*?}}|{%.*?%}|{#.*?#}", "", file.read_text(), flags=re.S)
    labels = re.findall(r'\b(?:aria-label|title|placeholder|alt|data-confirm)="([^"]*)"', html)
    text = re.sub(r"<(code|script)\b.*?</\1>|<[^>]*>|&\w+;", " ", html, flags=re.S)
    return set(re.findall(r"\b[A-Z][a-z]+", " ".join([text, *labels]))) - {"Sayso", "Redis"}


@functools.cache
def in_python():
    """What `tr` is given, what is posted without it, what is told later, and every string."""
    given, bare, told = set(TABLED), set(), set()
    strings = {f"{day} {{}}" for day in calendar.day_name}  # `strftime` writes these.
    for file in SOURCE.rglob("*.py"):
        met = not ENGLISH.match(file.relative_to(SOURCE).as_posix())
        for node in ast.walk(ast.parse(file.read_text())):
            strings.update(_shapes([node]))
            if met and isinstance(node, ast.Call) and node.args:
                name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
                if name == "tr" and isinstance(node.args[0], ast.Constant):
                    given.add(node.args[0].value)
                elif name == "Button" or ast.unparse(node.func) == "work.post":
                    bare.update(text for text in _shapes(node.args[:2]) if text[0].isupper())
                elif name in TELLING:
                    told.update(_shapes(node.args))
    told = {text for text in told if " " in text and not text.startswith(ENGLISH_MESSAGES)}
    return given, bare, told, strings


def _shapes(found):
    for node in found:
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        text = "".join(str(p.value) if isinstance(p, ast.Constant) else "{}" for p in parts)
        if re.search("[A-Za-z]", text):
            yield shape(text)
