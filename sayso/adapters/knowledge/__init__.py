"""The agents' knowledge bases: documents split into passages, with keyword and vector search."""
