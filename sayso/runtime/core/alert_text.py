"""Reads the body of an alert, and describes it in plain text. The text is untrusted.

The format that Alertmanager and Grafana share is understood. Other JSON is shown as a list of its
fields, and anything else as its first lines.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import orjson

from sayso.runtime.core.values import Json

MAX_LINES, MAX_LINE_CHARACTERS, MAX_DEPTH = 8, 160, 4
_TITLE_FIELDS = ("title", "alert", "alertname", "summary", "message", "text", "name")
_RESOLVED = ("resolved", "ok", "recovered")


@dataclass(frozen=True, slots=True)
class Alert:
    """An alert as people read it."""

    title: str
    lines: tuple[str, ...]
    is_cut: bool  # The body holds more lines than these.
    resolved: bool = False

    @property
    def headline(self) -> str:
        """One line that tells this alert from others."""
        return _short(": ".join(filter(None, (self.title, "; ".join(self.lines)))))


def describe(body: str) -> Alert:
    data = _parse(body)
    if not isinstance(data, dict):
        lines = (line for line in body.splitlines() if line.strip())
        return _alert(next(lines, ""), lines)
    states = (data.get("status"), data.get("state"))
    resolved = any(isinstance(state, str) and state.lower() in _RESOLVED for state in states)
    if isinstance(listed := data.get("alerts"), list) and (
        alerts := [item for item in listed if isinstance(item, dict) and _texts(item, "labels")]
    ):
        names = dict.fromkeys(_texts(alert, "labels").get("alertname", "") for alert in alerts)
        title = ", ".join(filter(None, names))
        title += f" ({len(alerts)})" if len(alerts) > 1 else ""
        return _alert(title, _alertmanager_lines(alerts, data.get("status")), resolved)
    key = next((name for name in _TITLE_FIELDS if isinstance(data.get(name), str)), None)
    rest = {name: value for name, value in data.items() if name != key}
    return _alert(data[key] if key else "", _fields(rest), resolved)


def field_value(body: str, path: str) -> object:
    """Return the JSON value at a path such as `alerts.0.fingerprint`, or None if there is none."""
    value = _parse(body)
    for name in path.split("."):
        if isinstance(value, dict):
            value = value.get(name)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return None
    return value


def _parse(body: str) -> object:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        return None


def _alert(title: str, lines: Iterator[str], resolved: bool = False) -> Alert:
    first = [_short(line) for line in islice(lines, MAX_LINES + 1)]
    return Alert(_short(title), tuple(first[:MAX_LINES]), len(first) > MAX_LINES, resolved)


def _alertmanager_lines(alerts: list[Json], status: object) -> Iterator[str]:
    for alert in alerts:
        notes, labels = _texts(alert, "annotations"), _texts(alert, "labels")
        own_status = alert.get("status", status)
        prefix = f"[{own_status}] " if isinstance(own_status, str) and own_status != status else ""
        shown = ", ".join(f"{name}={text}" for name, text in labels.items() if name != "alertname")
        if len(alerts) == 1:
            yield from filter(None, (notes.get("summary"), notes.get("description"), shown))
            if runbook := notes.get("runbook_url"):
                yield f"runbook_url: {runbook}"
        else:
            summary = notes.get("summary") or notes.get("description") or labels.get("alertname")
            yield prefix + " · ".join(filter(None, (summary, shown)))


def _texts(data: Json, name: str) -> dict[str, str]:
    table = data.get(name)
    items = table.items() if isinstance(table, dict) else ()
    return {key: value for key, value in items if isinstance(value, str)}


def _fields(value: object, path: tuple[str, ...] = ()) -> Iterator[str]:
    if not isinstance(value, dict | list):
        if value not in (None, ""):
            yield f"{'.'.join(path)}: {value}"
    elif len(path) < MAX_DEPTH:
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(inner, (*path, str(name)))


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= MAX_LINE_CHARACTERS else text[: MAX_LINE_CHARACTERS - 1] + "…"
