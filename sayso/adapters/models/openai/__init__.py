"""OpenAI, and any server that is compatible with its API."""
