"""Runs that start by the clock or by a webhook."""
