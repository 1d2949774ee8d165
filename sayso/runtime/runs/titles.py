"""Makes a session's title from its first message, without a model."""

import re
import unicodedata
from collections.abc import Sequence

from sayso.runtime.core.records import Run, Session
from sayso.runtime.core.states import Status

LENGTH = 48  # Of a title that Sayso makes. It fits a list of conversations.
MAX_LENGTH = 80  # Of any title.
CUT = "…"
_READ = 1000  # Only this much of a message is looked at.
_GREETING = re.compile(
    r"(?:(?:hi|hello|hey|good (?:morning|afternoon|evening))(?: there)?(?:[,.!]+\s*|$)"
    r"|(?:你好|您好|在吗|嗨)(?:[，。！？,!?\s]+|$))",
    re.IGNORECASE,
)
_REQUEST = re.compile(r"(?:please,? |(?:can|could|would) you |请问[，,]?|请?帮我)+", re.IGNORECASE)
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_MARKUP = re.compile(r"^\s*(?:#+|>|[-*]) +|\*\*|`", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=\w{3}[.!?]) |(?<=[。！？])|\n")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e]")  # The last ones reorder text.
_SHORT_SENTENCE = 16  # A first sentence that is shorter than this says too little by itself.


def is_wanted(session: Session) -> bool:
    """Whether the next message should give the title, because there is none or only a greeting."""
    return not session.title or (not session.named and bool(_GREETING.fullmatch(session.title)))


def from_message(message: str) -> str:
    """Return the first sentence without any greeting or markup, cut short after a word."""
    start = message[:_READ].strip()
    text = _MARKUP.sub("", _CODE_BLOCK.sub("\n", start).strip() or start).strip()
    plain = text
    for opening in (_GREETING, _REQUEST):
        plain = plain[found.end() :] if (found := opening.match(plain)) else plain
    if plain and plain != text:
        text = plain[0].upper() + plain[1:]
    end = _SENTENCE_END.search(text, _SHORT_SENTENCE)
    title = " ".join(text[: end.start() if end else None].split())
    if len(title) <= LENGTH:
        return title
    words = title[:LENGTH].rpartition(" ")[0]
    return (words if len(words) > LENGTH // 2 else title[: LENGTH - 1]).rstrip(",;:，、") + CUT


def shortened(text: str) -> str:
    """Fit a text that is already a heading, such as an alert's, on one line."""
    return " ".join(text[: MAX_LENGTH * 4].split())[:MAX_LENGTH]


def cleaned(title: str) -> str:
    """Put a given title on one line, without control characters. An invisible one becomes empty."""
    title = " ".join(_CONTROL.sub(" ", title).split())
    return title if any(unicodedata.category(one) not in ("Cf", "Zs") for one in title) else ""


def comes_from(title: str, message: str) -> bool:
    return title in (from_message(message), shortened(message))


def comes_from_run(title: str, run: Run) -> bool:
    """Whether a title was made from the run's message, or from the name of one of its files."""
    names = (str(file.get("name", "")) for file in run.attachments)
    return any(comes_from(title, text) for text in (run.content, *names))


def is_rough(title: str, runs: Sequence[Run]) -> bool:
    """Whether the title was cut short, and there is an answer to base a better one on."""
    return title.endswith(CUT) and any(run.status == Status.COMPLETED for run in runs)
