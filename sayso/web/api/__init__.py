"""The routes. Their paths and shapes are public; `docs/api.md` lists them."""
