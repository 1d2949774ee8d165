"""Measures how much of a model's requests a provider could serve from its cache."""

import itertools
import json
import os


def may_call(request):
    return "tools" in request and request.get("tool_choice") != "none"


def repeated_share(requests):
    """The share of the prompt bytes, with summaries, that repeat the previous prompt's start."""
    prompts = [json.dumps([r.get("tools"), r["messages"]]).encode() for r in requests]
    prefixes = map(os.path.commonprefix, itertools.pairwise(prompts))
    return sum(map(len, prefixes)) / sum(map(len, prompts))
