"""Language models. Each provider has a folder with a `spec.py`: see `sayso.config.registry`."""
