import contextlib

import pytest

from sayso.adapters.tools.network import upstream
from sayso.adapters.tools.network.certificates import Authority
from tests.fakes.site import FakeSite


@pytest.fixture
async def serve(tmp_path, monkeypatch):
    """Starts a site. The gateway trusts the certificate of a secure one, unless told not to."""
    (trusted := tmp_path / "trusted.pem").write_bytes(
        Authority().certificate
    )  # It cannot be empty.
    (repositories := tmp_path / "repositories").mkdir()
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    upstream.tls_settings.cache_clear()
    async with contextlib.AsyncExitStack() as stack:

        async def serve(*, is_trusted=True, **options):
            site = await stack.enter_async_context(FakeSite(git_folder=repositories, **options))
            if site.authority and is_trusted:
                trusted.write_bytes(trusted.read_bytes() + site.authority.certificate)
            return site

        yield serve
    upstream.tls_settings.cache_clear()
