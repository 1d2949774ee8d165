"""Offers buttons as reactions, since Matrix has none.

A message lists each reaction with its label. It also holds the data of its buttons, so that nothing
has to be stored for a reaction to be understood after a restart.
"""

from collections.abc import Sequence

from sayso.runtime.approvals import cards
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Button, Json
from sayso.runtime.runs import progress

FIELD = "sayso.buttons"  # Every text that a Sayso bot sends has it, with or without buttons.
_BY_STYLE = {"primary": "✅", "danger": "❌"}
_BY_ACTION = {cards.EDIT: "✏️", progress.STOP: "🛑"}
_NUMBERS = (*(f"{n}\ufe0f\u20e3" for n in range(1, 10)), "🔟", *map(chr, range(0x1F1E6, 0x1F200)))


def _bare(symbol: str) -> str:
    """Clients differ in whether they add the character that asks for an emoji's coloured form."""
    return symbol.replace("\ufe0f", "")


_SYMBOLS = frozenset(map(_bare, (*_BY_STYLE.values(), *_BY_ACTION.values(), *_NUMBERS)))


def assign(buttons: Sequence[Button]) -> dict[str, Button]:
    """Give each button a reaction of its own. A thumb is never one, as it may mean only "seen"."""
    assigned: dict[str, Button] = {}
    numbers = iter(_NUMBERS)
    for button in buttons:
        symbol = _BY_STYLE.get(button.style) or _BY_ACTION.get(button.data.partition(":")[0])
        assigned[symbol if symbol and symbol not in assigned else next(numbers)] = button
    return assigned


def legend(assigned: dict[str, Button]) -> str:
    choices = " · ".join(f"{symbol} {button.label}" for symbol, button in assigned.items())
    text = tr("React to choose: {choices}", choices=choices)
    if any(button.data.startswith("approve:") for button in assigned.values()):
        text += "\n" + tr("Or reply with !approve, or with !deny and a reason.")
    return text


def may_be_button(symbol: object) -> bool:
    return isinstance(symbol, str) and _bare(symbol) in _SYMBOLS


def data_for(symbol: str, content: Json) -> str | None:
    """Return the data of the button that a reaction stands for in this version of a message."""
    offered: dict[str, str] = content.get(FIELD, {})
    return next((data for key, data in offered.items() if _bare(key) == _bare(symbol)), None)
