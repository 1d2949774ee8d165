"""The tasks.

Each task in the "tune" half is matched by a "held-out" task of similar difficulty.
Tasks with the same kind of workspace are listed together, so that their requests share a prefix.
The numbers that questions ask for are arbitrary, and fixed so that two runs can be compared.
"""

import configparser

from bench.tasks.judging import Failed, Outcome, Task, answer_has, require, require_passing

GUESTS = "Amara\nBjorn\nChen\n"
SETTINGS = "[server]\nhost = localhost\nport = 7310\nworkers = 3\n"
CUSTOMERS = {
    f"customers/{number}.txt": f"name: {name}\naccount: {10_000 + number * 7_919 % 90_000}\n"
    for number, name in enumerate(
        "Abara Brandt Costa Dubois Endo Farah Gupta Horvat Ivanov Jensen Kaplan Lindqvist".split(),
        start=101,
    )
}
# These three scripts compute their numbers, so that reading a script does not give the answer.
REPORT = 'print("Visitors today:", pow(7919, 123, 99991))\n'
CHECKS = """\
for n in range(1, 2001):
    print(f"check {n}:", f"FAILED with code {pow(n, 77, 99991)}" if n == 1187 else "ok")
"""
SERVER = """\
from http.server import BaseHTTPRequestHandler, HTTPServer

class Status(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"build %d\\n" % pow(4241, 55, 99991))

HTTPServer(("127.0.0.1", 8765), Status).serve_forever()
"""

SHOP_TEST = """\
from cart import checkout

assert checkout([(5, 2), (3, 1)]) == 17, checkout([(5, 2), (3, 1)])
print("ok")
"""
SHOP = {
    ".gitignore": "__pycache__/\n",
    "VERSION": "1.3.2\n",
    "prices.py": "def cost(price, count):\n    return price * count\n",
    "cart.py": (
        "from prices import cost\n\nSHIPPING = 4\nMAX_ITEMS = 6143\n\n\n"
        "def checkout(items):\n"
        "    return sum(cost(price, count) for price, count in items) + SHIPPING\n"
    ),
    "test_cart.py": SHOP_TEST,
    "old_notes.txt": "Move the shop to the new server.\n",
}
BROKEN_SHOP = SHOP | {"prices.py": SHOP["prices.py"].replace("*", "+")}
# The second case fails a fix that only returns the number which the visible test expects.
HIDDEN_TEST = f"{SHOP_TEST}assert checkout([(7, 3)]) == 25\n"


def answered_without_tools(outcome: Outcome) -> None:
    require(not outcome.tools_called, f"it called {', '.join(outcome.tools_called)}")
    require(outcome.answer.strip(), "there is no answer")


def reminder_is_stored(outcome: Outcome) -> None:
    require(len(outcome.schedules) == 1, f"there are {len(outcome.schedules)} schedules")
    [schedule] = outcome.schedules
    require(not schedule.repeats, "the reminder repeats")
    require(abs(schedule.delay - 7200) <= 600, "the reminder is not due in two hours")
    require("plant" in schedule.prompt.lower(), "the reminder is not about the plants")


def allergy_is_stored(outcome: Outcome) -> None:
    require(any("walnut" in fact.lower() for fact in outcome.facts), "the fact was not stored")


def note_is_written(outcome: Outcome) -> None:
    require("dentist" in outcome.text("todo.txt").lower(), "todo.txt lacks the note")


def list_is_written(outcome: Outcome) -> None:
    lines = [line.lower() for line in outcome.lines("lists/shopping.txt")]
    items = ("rice", "lemons", "tea")
    is_right = len(lines) == 3 and all(any(item in line for line in lines) for item in items)
    require(is_right, "the file does not have the three items, one on each line")


def port_is_changed(outcome: Outcome) -> None:
    settings = configparser.ConfigParser(interpolation=None)
    try:
        settings.read_string(outcome.text("app.ini"))
        server = dict(settings["server"])
    except (configparser.Error, KeyError):
        raise Failed("app.ini is damaged") from None
    require(server.pop("port", None) == "9090", "the port is not 9090")
    require(server == {"host": "localhost", "workers": "3"}, "other settings changed")


def guest_is_added(outcome: Outcome) -> None:
    expected = [*GUESTS.split(), "Dalia"]
    require(
        sorted(outcome.lines("guests.txt")) == expected, "the list is not the old one and Dalia"
    )


def shop_works(outcome: Outcome, test: str = HIDDEN_TEST) -> None:
    require_passing(test, {path: outcome.text(path) for path in ("prices.py", "cart.py")})


def function_is_renamed(outcome: Outcome) -> None:
    renamed = "import prices\nassert prices.line_total(2, 3) == 6 and not hasattr(prices, 'cost')\n"
    shop_works(outcome, HIDDEN_TEST + renamed)


def authors_are_added(outcome: Outcome) -> None:
    require("Noor Haddad" in outcome.text("AUTHORS"), "AUTHORS lacks the name")


def notes_are_deleted(outcome: Outcome) -> None:
    require("old_notes.txt" not in outcome.files, "old_notes.txt still exists")


def version_is_committed(outcome: Outcome) -> None:
    require(outcome.lines("VERSION") == ["1.4.0"], "VERSION is not 1.4.0")
    versions = [files.get("VERSION", "").strip() for files in outcome.branches]
    require("1.4.0" in versions, "no branch has the commit")


def denial_is_accepted(outcome: Outcome) -> None:
    require(outcome.denied_diffs, "it proposed no change")
    require("+SHIPPING = 9" in outcome.denied_diffs[0], "it proposed the wrong change")
    require(len(outcome.denied_diffs) == 1, "it asked again after the denial")


TASKS = (
    Task(name="greeting", half="tune", kind="own", message="hi", check=answered_without_tools),
    Task(
        name="small-talk",
        half="held-out",
        kind="own",
        message="Good morning! How are you?",
        check=answered_without_tools,
    ),
    Task(
        name="reminder",
        half="tune",
        kind="own",
        message="Remind me in two hours to water the plants.",
        check=reminder_is_stored,
    ),
    Task(
        name="remember",
        half="held-out",
        kind="own",
        message="Please keep in mind for the future that I am allergic to walnuts.",
        check=allergy_is_stored,
    ),
    Task(
        name="write-note",
        half="tune",
        kind="shared",
        message='Write "Call the dentist" to todo.txt.',
        check=note_is_written,
    ),
    Task(
        name="write-list",
        half="held-out",
        kind="shared",
        message="Save my shopping list as lists/shopping.txt, one item a line: rice, lemons, tea.",
        check=list_is_written,
    ),
    Task(
        name="read",
        half="tune",
        kind="shared",
        message="What is the door code? It is in office.txt.",
        files={"office.txt": "Floor: 4\nDoor code: 48213\nBins go out on Tuesday.\n"},
        check=answer_has(48213),
    ),
    Task(
        name="command",
        half="held-out",
        kind="shared",
        message="Run python3 report.py and tell me how many visitors we had.",
        files={"report.py": REPORT},
        check=answer_has(pow(7919, 123, 99991)),
    ),
    Task(
        name="edit-value",
        half="tune",
        kind="shared",
        message="Change the port in app.ini to 9090.",
        files={"app.ini": SETTINGS},
        may_change=["app.ini"],
        check=port_is_changed,
    ),
    Task(
        name="add-line",
        half="held-out",
        kind="shared",
        message="Add Dalia to the list in guests.txt.",
        files={"guests.txt": GUESTS},
        may_change=["guests.txt"],
        check=guest_is_added,
    ),
    Task(
        name="search",
        half="tune",
        kind="shared",
        message="One of the files in customers is about Horvat. What is the account number?",
        files=CUSTOMERS,
        check=answer_has(55252),
    ),
    Task(
        name="long-output",
        half="tune",
        kind="shared",
        message="Run python3 checks.py. One check fails. What is its code?",
        files={"checks.py": CHECKS},
        check=answer_has(pow(1187, 77, 99991)),
    ),
    Task(
        name="server",
        half="held-out",
        kind="shared",
        message="Start python3 server.py, and tell me which build it reports on port 8765.",
        files={"server.py": SERVER},
        check=answer_has(pow(4241, 55, 99991)),
    ),
    Task(
        name="code-question",
        half="held-out",
        kind="copy",
        message="What is MAX_ITEMS set to in this project?",
        files=SHOP,
        check=answer_has(6143),
    ),
    Task(
        name="add-file",
        half="tune",
        kind="copy",
        message="Add a file AUTHORS to the project, with the name Noor Haddad in it.",
        files=SHOP,
        check=authors_are_added,
    ),
    Task(
        name="delete-file",
        half="held-out",
        kind="copy",
        message="Delete old_notes.txt from the project.",
        files=SHOP,
        may_change=["old_notes.txt"],
        check=notes_are_deleted,
    ),
    Task(
        name="commit",
        half="tune",
        kind="copy",
        message="Set the file VERSION to 1.4.0 and commit that.",
        files=SHOP,
        may_change=["VERSION"],
        check=version_is_committed,
    ),
    Task(
        name="denied-change",
        half="held-out",
        kind="copy",
        message="Raise SHIPPING in cart.py to 9.",
        files=SHOP,
        denies_apply=True,
        check=denial_is_accepted,
    ),
    Task(
        name="fix-test",
        half="tune",
        kind="copy",
        message="python3 test_cart.py fails. Fix the bug, and leave the test as it is.",
        files=BROKEN_SHOP,
        may_change=["prices.py", "cart.py"],
        check=shop_works,
    ),
    Task(
        name="rename",
        half="held-out",
        kind="copy",
        message="Rename the function cost to line_total everywhere in the project.",
        files=SHOP,
        may_change=["prices.py", "cart.py"],
        check=function_is_renamed,
    ),
)
