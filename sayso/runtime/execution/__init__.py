"""Executes runs.

`worker` claims a session's next run with `claim`, and drives one of the `graphs`. The graph's nodes
work on a `Turn`, and call the model through `model_calls` and the tools through `tool_calls`.
"""
