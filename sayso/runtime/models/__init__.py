"""Builds requests from a session's history, and sends them with retries and fallbacks."""
