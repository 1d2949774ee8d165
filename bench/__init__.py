"""Measurements too long or too noisy for the test suite. `docs/performance.md` has the figures."""
