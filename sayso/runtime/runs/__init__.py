"""The life of a run: accepted, claimed, driven, and brought to rest or to its end."""
