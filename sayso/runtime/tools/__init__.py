"""The tools that work on the engine's own state, and what all tools are made from."""
