"""Metrics and traces. `watching` makes spells of the engine's events, and the others take them."""
