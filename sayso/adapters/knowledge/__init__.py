"""The agents' knowledge bases: documents, cut into passages, found by words and by meaning."""
