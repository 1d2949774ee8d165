"""Speech to text, through an OpenAI-compatible endpoint or on this machine."""
