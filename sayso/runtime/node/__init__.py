"""The in-memory state of this process: the dispatcher, the event hub and the channels.

Nothing here is stored, and losing it loses no work.
"""
