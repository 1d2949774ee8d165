"""The jobs that change a run's stored state.

`submissions` creates runs, `decisions` handles votes, `control` stops and pauses runs, and
`lifecycle` suspends and ends them. None of this calls a model or a tool: `execution` does that.
"""
