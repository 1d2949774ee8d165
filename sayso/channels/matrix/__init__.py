"""The Matrix channel, on matrix-nio."""
