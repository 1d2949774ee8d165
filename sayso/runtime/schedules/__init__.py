"""Schedules, which start runs at set times or when a webhook is called.

`operations` and `tools` create and change them. `scheduler` and `webhooks` decide when one fires,
and `launch` starts its run.
"""
