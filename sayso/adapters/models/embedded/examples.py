"""The few-shot examples for the demo model, which follows examples better than instructions."""

from typing import NamedTuple

from sayso.runtime.core.values import Json, Message
from sayso.runtime.ports.tool import ToolSpec


def _spec(name: str, description: str, *arguments: str) -> ToolSpec:
    properties = {argument: {"type": "string"} for argument in arguments}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    return ToolSpec(name, description, schema)


# A pseudo-tool that stands for using no tool. Given a free choice between a call and text, the
# model either calls tools for a greeting or describes work that it never did.
CHAT = _spec("chat", "Talk to the user: greetings, thanks, jokes and general questions.")

# Shorter descriptions of the built-in tools. Being fixed, they can also be cached in advance.
BRIEF_SPECS = {
    spec.name: spec
    for spec in (
        _spec("current_time", "Get the current date and time."),
        _spec("read_file", "Read a file.", "path"),
        _spec("list_files", "List the files in a folder.", "path"),
        _spec("write_file", "Create a file with the given text.", "path", "content"),
        _spec("edit_file", "Replace text in a file.", "path", "old", "new"),
        _spec("shell", "Run a shell command.", "command"),
    )
}


class Choice(NamedTuple):
    request: str
    tool: str
    arguments: Json


class Answer(NamedTuple):
    tool: str
    request: str
    result: str
    answer: str


CHOOSE = "Choose the one function that fits the user's message."
CHOICES = (
    Choice("Hello!", "chat", {}),
    Choice("What time is it?", "current_time", {}),
    Choice(
        "Create a file named plan.md that says Ship it on Friday",
        "write_file",
        {"path": "plan.md", "content": "Ship it on Friday"},
    ),
    Choice("What does report.txt say?", "read_file", {"path": "report.txt"}),
    Choice("what is 7 times 3?", "chat", {}),
    Choice("Which files are there?", "list_files", {"path": "."}),
    Choice("put 'eggs' in list.txt", "write_file", {"path": "list.txt", "content": "eggs"}),
    Choice(
        "Change tea to coffee in menu.txt",
        "edit_file",
        {"path": "menu.txt", "old": "tea", "new": "coffee"},
    ),
    Choice("What can you help me with?", "chat", {}),
    Choice("Run df -h", "shell", {"command": "df -h"}),
    Choice(
        "Write a line about the sea to sea.txt",
        "write_file",
        {"path": "sea.txt", "content": "The sea is wide and blue."},
    ),
    Choice("what day is it today", "current_time", {}),
    Choice("show me main.py", "read_file", {"path": "main.py"}),
    Choice(
        'Can you save "Good night, moon" to story.txt?',
        "write_file",
        {"path": "story.txt", "content": "Good night, moon"},
    ),
    Choice("thanks, who are you?", "chat", {}),
)

# Without this example, the model answers a greeting by repeating it.
SMALL_TALK = (Message("user", "hey"), Message("assistant", "Hello! How can I help you today?"))

REPORT_SUCCESS = "Answer the user in one sentence, using the tool result."
SUCCESSES: tuple[Answer, ...] = (
    Answer(
        "current_time",
        "What time is it?",
        "Tuesday 2025-03-04 09:15:42+00:00 (UTC)",
        "It is 09:15 on Tuesday, 2025-03-04.",
    ),
    Answer(
        "read_file",
        "What does report.txt say?",
        "Sales rose in May.",
        'report.txt says "Sales rose in May."',
    ),
    Answer("list_files", "Which files are there?", "a.py\nb.md", "The files are a.py and b.md."),
    Answer(
        "edit_file",
        "Change tea to coffee in menu.txt",
        "Edited menu.txt.",
        "I changed tea to coffee in menu.txt.",
    ),
    Answer("shell", "Run whoami", "maria", "The command printed: maria"),
    Answer(
        "write_file",
        "Create a file named plan.md that says Ship it on Friday",
        "Wrote 17 bytes to plan.md.",
        "I wrote the file plan.md for you.",
    ),
)

REPORT_FAILURE = "The tool call failed. Tell the user in one sentence what you could not do."
FAILURES: tuple[Answer, ...] = (
    Answer(
        "read_file",
        "What does report.txt say?",
        "report.txt: No such file or directory.",
        "I could not read report.txt, because there is no such file.",
    ),
    Answer(
        "shell",
        "Run df -h",
        "Denied by Maria. The call did not run. Reason: not on this server",
        'I could not run the command, because Maria denied it: "not on this server".',
    ),
    Answer(
        "edit_file",
        "Change tea to coffee in menu.txt",
        "The old text occurs 0 times in menu.txt, not exactly once.",
        "I could not edit menu.txt, because the text was not found.",
    ),
    Answer(
        "write_file",
        "Create a file named plan.md that says Ship it on Friday",
        "Denied by Tom. The call did not run.",
        "I could not write plan.md, because Tom denied it.",
    ),
)
