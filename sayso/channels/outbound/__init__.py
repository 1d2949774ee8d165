"""Sends the outbox to chats. `worker.py` decides what is sent when, and `writer.py` sends it.

`progress.py` keeps the progress messages of runs up to date.
"""
