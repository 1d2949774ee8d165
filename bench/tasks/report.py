"""Formats results as the rows of a table, and as transcripts."""

import json
from collections.abc import Sequence

from bench.tasks.runner import Result

ROW = "{:<14} {:<8} {:>6} {:>9} {:>8} {:>8} {:>6} {:>10} {:>7}"
HEADING = ROW.format(
    *"Task Half Passed Approvals Requests Prompt Cached Completion Seconds".split()
)
# The fields that a transcript shows for each type of event.
TRANSCRIBED = {
    "model_call": ("seconds", "usage", "error"),
    "tool_call_start": ("tool", "arguments"),
    "tool_call_end": ("tool", "ok", "result"),
    "approval_required": ("kind", "tool", "arguments", "reason", "diff"),
    "approval_resolved": ("decision",),
    "notice": ("text",),
    "complete": ("finishReason", "content"),
    "error": ("error",),
    "cancel": ("error",),
}


def task_row(result: Result) -> str:
    row = _row(result.task.name, result.task.half, "no" if result.failure else "yes", [result])
    return f"{row}  {_remarks(result)}".rstrip()


def total_rows(results: Sequence[Result]) -> list[str]:
    """One row for each half that was run, and one for both if both were run."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.task.half, []).append(result)
    if len(groups) > 1:
        groups["both"] = list(results)
    return [
        _row("Total", half, f"{sum(not r.failure for r in group)}/{len(group)}", group)
        for half, group in groups.items()
    ]


def transcript(result: Result) -> str:
    lines = [f"message: {result.task.message}"]
    for kind, data in result.events:
        if kind in TRANSCRIBED:
            shown = {key: data[key] for key in TRANSCRIBED[kind] if data.get(key) is not None}
            lines.append(f"{kind}: {json.dumps(shown, ensure_ascii=False)}")
    lines.append(f"verdict: {'failed' if result.failure else 'passed'} {_remarks(result)}".rstrip())
    return "\n".join(lines) + "\n"


def _remarks(result: Result) -> str:
    remarks = "; ".join(filter(None, [result.failure, result.cut_short]))
    return remarks and f"({remarks})"


def _row(name: str, half: str, passed: str, results: Sequence[Result]) -> str:
    prompt, cached, completion = (
        sum(result.tokens(key) for result in results)
        for key in ("promptTokens", "cachedTokens", "completionTokens")
    )
    return ROW.format(
        name,
        half,
        passed,
        sum(result.approvals for result in results),
        sum(result.requests for result in results),
        f"{prompt:,}",
        f"{cached / prompt:.0%}" if prompt else "-",
        f"{completion:,}",
        f"{sum(result.seconds for result in results):.0f}",
    )
