"""From a platform's message to a stored one. Begin with `intake`."""
