"""Reads the operator's outbound proxy from `HTTPS_PROXY` and the other standard variables."""

from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL


def proxy_for(url: URL) -> str | None:
    """Return the address of the proxy for this URL, or None if it is reached directly."""
    proxies = getproxies_environment()
    if proxy_bypass_environment(f"{url.host}:{url.port}", proxies):
        return None
    secure = url.scheme in ("https", "wss")
    address = str(proxies.get("https" if secure else "http") or proxies.get("all") or "").strip()
    return (address if "://" in address else f"http://{address}") if address else None
