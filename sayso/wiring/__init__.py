"""Build each part of the gateway from its settings. An SDK is imported only if it is configured."""
