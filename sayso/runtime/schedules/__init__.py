"""Runs that no person starts: at set times, by a webhook, or by another bot's message.

`operations`, `editing` and `tools` create and change schedules. `scheduler` and `webhooks` decide
when one fires, and `launch` starts its run. `triggers` does both for other bots. `alerts` gives
each delivery to a webhook or a trigger its conversation and its run.
"""
