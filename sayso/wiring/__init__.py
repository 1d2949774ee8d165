"""Make each part from its settings. An SDK is imported only here, and only if it is configured."""
