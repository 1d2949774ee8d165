"""The engine. It imports no SDK and nothing else of Sayso: the rest plugs into its ports."""
