"""Looks up a hosted model's list price and context window in the offline data of genai-prices.

The lookup runs in a child process, because the data would otherwise stay in the gateway's memory.
"""

import json
import re
from datetime import UTC, datetime
from typing import Any

from sayso.adapters import child_process

_BOUNDS = child_process.Bounds(seconds=30, at_once=2)
_HALF_HOUR = 1800
_RATES = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
}


async def look_up(model: str, address: str, now: float) -> dict[str, Any]:
    """Return a model's `context_tokens`, its price `tiers`, and the time `until` which they apply.

    An unknown model has no context window and no tiers. Raises `child_process.Unreadable`.
    """
    question = json.dumps([model, address, now]).encode()
    listing: dict[str, Any] = json.loads(
        await child_process.run("models.catalog:answer", question, bounds=_BOUNDS)
    )
    return listing


def answer(question: bytes) -> str:
    """The part of `look_up` that runs in the child process."""
    model, address, now = json.loads(question)
    # Some prices depend on the date or the time of day. They change on the hour or half hour.
    times = [now, *((now // _HALF_HOUR + step) * _HALF_HOUR for step in range(1, 49))]
    if (found := _find(model, address)) is None:
        return json.dumps({"context_tokens": None, "tiers": [], "until": times[-1]})
    prices = [found.get_prices(datetime.fromtimestamp(time, UTC)) for time in times]
    until = next((t for t, price in zip(times, prices, strict=True) if price != prices[0]), None)
    listing = {"context_tokens": found.context_window, "tiers": _tiers(prices[0])}
    return json.dumps(listing | {"until": until or times[-1]})


def _find(model: str, address: str) -> Any:
    """Find the model by the server's address if the catalog knows it, or else by its name alone."""
    import genai_prices

    tries: list[tuple[str, dict[str, Any]]] = [(model, {"provider_api_url": address})]
    if ".api.aws" in address:
        tries.append((model, {"provider_id": "aws"}))
    if model.startswith("qwen"):  # The catalog lacks DashScope, whose models OpenRouter resells.
        tries.append((f"qwen/{model}", {"provider_id": "openrouter"}))
    tries.append((re.sub(r"^.*(/|anthropic\.|openai\.)", "", model), {}))
    for name, where in tries:
        try:
            return genai_prices.calc_price(genai_prices.Usage(), name, **where).model
        except LookupError:
            continue
    return None


def _tiers(price: Any) -> list[dict[str, float]]:
    """Return the rates for prompts `above` each size, smallest size first."""
    rates = {ours: getattr(price, theirs) for ours, theirs in _RATES.items()}
    rates["input"], rates["output"] = rates["input"] or 0, rates["output"] or 0
    rates = {name: rates["input"] if rate is None else rate for name, rate in rates.items()}
    starts = {0, *(tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ()))}

    def at(rate: Any, start: int) -> float:
        reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
        return float(reached[-1] if reached else getattr(rate, "base", rate))

    return [
        {name: at(rate, start) for name, rate in rates.items()} | {"above": start}
        for start in sorted(starts)
    ]
