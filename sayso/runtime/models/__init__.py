"""Builds model requests from a session's ledger, and sends them with retries and fallbacks."""
