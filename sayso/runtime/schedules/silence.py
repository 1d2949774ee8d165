"""The word with which a scheduled run says that it has nothing to tell. No person is shown it."""

import re

WORD = "NOTHING_TO_REPORT"
_DECORATED = re.compile(
    r"[*`\"'“「\[(<【]{0,4}NOTHING\\?_TO\\?_REPORT[.!。]?[*`\"'”」\])>】]{0,4}[.!。]?",
    re.IGNORECASE,
)
_ALONE = re.compile(
    r"[\W_]*(?:(?:answer|status|result)\W+)?nothing[\W_]+to[\W_]+report[\W_]*", re.I
)


def without_word(answer: str) -> str:
    """Empty if the answer says no more than the word. News that comes beside it is kept."""
    if _ALONE.fullmatch(answer):
        return ""
    rest, count = _DECORATED.subn("", answer)
    return rest.strip() if count else answer
