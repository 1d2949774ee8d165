"""Finds Sayso's own words in its source, so that tests can compare them with the catalogues."""

import ast
import calendar
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import nodes

import sayso
from sayso.channels.commands import MENU
from sayso.channels.inbound import catchup
from sayso.runtime.approvals import cards
from sayso.runtime.core import errors
from sayso.runtime.runs import results
from sayso.web.page.render import templates

SOURCE = Path(sayso.__file__).parent
TEMPLATES = sorted(SOURCE.glob("web/templates/**/*.html"))
# A string given to one of these is stored or raised in English, and shown to a person later.
TELLING = {
    *("Text", "as_text", "sentences", "with_full_stop"),
    *("ModelError", "Unfetchable", "Unreadable", "cancel", "fail", "warn"),
    *(kind.__name__ for kind in errors.Refused.__subclasses__()),
}
# The messages of these modules are for programs, models, the CLI or setup, and stay English.
ENGLISH = re.compile(
    r"api\.py|cli/|config/|testing/|adapters/(voice|models/embedded)/"
    r"|runtime/(history/archive|execution/delegation|schedules/webhooks)"
    r"|web/(auth|http|uploads|pagination|openai_api|api/(metrics|channels))"
)
ENGLISH_MESSAGES = ("Last-Event-ID ", "Send the file itself as the body", "Sayso is running on ")
# The keys that reach `tr` or `Text` through a variable.
TABLED = {
    *(label for choices in cards.CHOICES.values() for label in choices.values()),
    *(
        text
        for table in (cards.GRANTS, cards.TITLES, cards.SETTLED, MENU)
        for text in table.values()
    ),
    *results.PLAN_MARKS,
    *("member", "approver", "admin", "removed", "no access", "paused", "skipped"),
    *calendar.day_name,
    catchup.UNREAD,
}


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
    """The words of a template that do not go through `tr`, apart from code."""
    html = re.sub(r"{{.*?}}|{%.*?%}|{#.*?#}", "", file.read_text(), flags=re.S)
    labels = re.findall(r'\b(?:aria-label|title|placeholder|alt|data-confirm)="([^"]*)"', html)
    text = re.sub(r"<(code|script)\b.*?</\1>|<[^>]*>|&\w+;", " ", html, flags=re.S)
    return set(re.findall(r"\b[A-Z][a-z]+", " ".join([text, *labels]))) - {"Sayso"}


@dataclass
class Found:
    keys: set = field(default_factory=set)  # The literals that need a translation.
    literals: set = field(default_factory=set)  # Every string literal.
    untranslatable: set = field(default_factory=set)  # F-strings, and posts that skip `tr`.
    mismatched: set = field(default_factory=set)  # Templates whose `Text` has other values.

    def read(self, source, *, for_people=True):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.literals.add(node.value)
            elif for_people and isinstance(node, ast.Call) and node.args:
                self._read_call(node)
        return self

    def _read_call(self, call):
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
        first = call.args[0]
        if name in ("tr", "Text") and isinstance(first, ast.Constant):
            self.keys.add(first.value)
            placeholders = set(re.findall(r"{(\w+)}", first.value))
            if name == "Text" and placeholders != {value.arg for value in call.keywords}:
                self.mismatched.add(first.value)
        elif name == "Button" or ast.unparse(call.func) == "work.post":
            words = map(_words, call.args[:2])
            self.untranslatable.update(text for text in words if text[:1].isupper())
        elif name in TELLING:
            for argument in call.args:
                if " " in (text := _words(argument)) and not text.startswith(ENGLISH_MESSAGES):
                    is_literal = isinstance(argument, ast.Constant)
                    (self.keys if is_literal else self.untranslatable).add(text)


@functools.cache
def in_python():
    found = Found(keys=set(TABLED))
    for file in SOURCE.rglob("*.py"):
        for_people = not ENGLISH.match(file.relative_to(SOURCE).as_posix())
        found.read(file.read_text(), for_people=for_people)
    return found


def _words(node):
    """The text of a literal or an f-string, with `{}` for each value and for anything else."""
    parts = node.values if isinstance(node, ast.JoinedStr) else [node]
    return "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in parts)
