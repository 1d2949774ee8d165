"""Metrics and traces. `spans` turns the engine's events into spans for `metrics` and `traces`."""
