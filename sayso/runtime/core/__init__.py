"""The lowest layer: stored records, shared values, errors, translation and small helpers."""
