"""Receives chat events and stores them. Begin reading with `handler.py`."""
