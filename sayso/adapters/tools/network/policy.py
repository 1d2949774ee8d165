"""Decides which requests one call may make, and which headers go with each. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from yarl import URL

from sayso.adapters.tools.network.credentials import Credential, best_for, may_climb
from sayso.adapters.tools.web.addresses import is_permitted
from sayso.runtime.core.hosts import Host, name_in, same_origin

Headers = list[tuple[str, str]]

MAX_BODY_BYTES = 2 * 2**30
MAX_GIT_FETCH_BYTES = 16 * 2**20  # It lists commits, with 50 bytes for each.
_GIT_FETCH = "application/x-git-upload-pack-request"
# These describe one connection, so they are not passed on to the next.
HOP_HEADERS = frozenset(
    "connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    "transfer-encoding upgrade".split()
)
# A download keeps only these, because a token can travel in a header of any name.
_DOWNLOAD_HEADERS = frozenset(
    "accept accept-encoding accept-language cache-control content-encoding content-length "
    "content-type git-protocol if-match if-modified-since if-none-match if-range "
    "if-unmodified-since pragma range user-agent".split()
)
# With these, a server could echo a credential in a form, or in pieces, that cannot be masked.
NOT_WITH_A_MASK = frozenset(("accept-encoding", "if-range", "range"))
# With these, a server may use another method or address than the one that was judged.
NOT_WITH_A_CREDENTIAL = frozenset(
    "forwarded x-forwarded-host x-forwarded-prefix x-http-method "
    "x-http-method-override x-method-override x-original-method x-original-url "
    "x-rewrite-url".split()
)


class Refusal(Exception):
    """A request was not sent, or got no answer. The message is for the model."""

    def __init__(self, text: str, status: int = 403) -> None:
        super().__init__(text)
        self.status = status


class Unanswered(Refusal):
    """A request broke off after it may have reached its server."""


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    url: URL
    headers: Headers  # The names are in lower case.

    def header(self, name: str) -> str | None:
        return next((value for own, value in self.headers if own == name), None)

    @property
    def has_body(self) -> bool:
        return bool(self.header("transfer-encoding") or int(self.header("content-length") or 0))


@dataclass(frozen=True, slots=True)
class Permit:
    """How a request may be sent."""

    headers: Headers
    max_body_bytes: int = MAX_BODY_BYTES
    credential: Credential | None = None  # The credential that is among the headers.
    secrets: Sequence[str] = ()  # What must be masked in the answer.


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What one call may reach."""

    listed: Sequence[Host] = ()  # The hosts from the settings, which are open for downloads.
    opened: Sequence[Host] = ()  # The hosts that the call named, which are open for any method.
    credentials: Sequence[Credential] = ()  # The credentials that the call may use.
    everything: bool = False  # Whether the settings open the whole network.
    private: Sequence[str] = ()  # More private names and networks, from `[web] allow_private`.
    # Every credential. A server may show later what it was sent, so its answers are always masked.
    known: Sequence[Credential] = ()
    usable: Sequence[Credential] = ()  # The credentials that another call could ask for.

    def check_host(self, url: URL) -> None:
        """Raise `Refusal` if no request to this host and port can be permitted."""
        hosts = [*self.listed, *self.opened, *map(_exactly, self.credentials)]
        if not (self.everything or any(host.covers(url) for host in hosts)):
            raise Refusal(f"{Host.of(url)} is not an allowed host. {self._how_to_ask(url)}")

    def may_dial(self, url: URL, address: str) -> bool:
        """Whether the URL's host may be reached at this IP address.

        The settings must name a private one. A wildcard does not, since outsiders may be able to
        make names under it.
        """
        named = [*self.listed, *map(_exactly, self.credentials)]
        if self.everything or any(host.covers(url) and not host.is_wildcard for host in named):
            return True
        return is_permitted(name_in(url), address, self.private)

    def permit(self, request: Request) -> Permit:
        """Return how to send a request, or raise `Refusal`."""
        method, url = request.method, request.url
        self.check_host(url)
        masked = (each for each in (*self.known, *self.credentials) if same_origin(url, each.url))
        secrets = list(dict.fromkeys(secret for each in masked for secret in each.secrets))
        dropped = {"host", "expect", *HOP_HEADERS, *(NOT_WITH_A_MASK if secrets else ())}
        headers = [(name, value) for name, value in request.headers if name not in dropped]
        if credential := best_for(self.credentials, method, url):
            dropped = {credential.header.lower(), *NOT_WITH_A_CREDENTIAL}
            headers = [h for h in headers if h[0].replace("_", "-") not in dropped]
            headers.append((credential.header, credential.value))
            return Permit(headers, credential=credential, secrets=secrets)
        if self.everything or any(host.covers(url) for host in self.opened):
            return Permit(headers, secrets=secrets)
        if any(host.covers(url) for host in self.listed) and _is_download(request):
            headers = [(name, value) for name, value in headers if name in _DOWNLOAD_HEADERS]
            return Permit(headers, MAX_GIT_FETCH_BYTES, secrets=secrets)
        raise Refusal(self._why_not(method, url))

    def _why_not(self, method: str, url: URL) -> str:
        for each in self.credentials:
            if each.covers(url):
                only = f", only for {', '.join(each.methods)}" if each.methods else ""
                return f"The credential {each.name} is not for {method}{only}."
        for each in self.credentials:
            if _exactly(each).covers(url):
                asked = str(url.with_query(None))[:100]
                return f"{asked} is not under {each.url}, the address of {each.name}."
        how = self._how_to_ask(url)
        return f"{Host.of(url)} is open only for downloads, not for {method}. {how}"

    def _how_to_ask(self, url: URL) -> str:
        """Name a credential first, since opening its host would lead only to a 401."""
        by_host = f'hosts=["{Host.of(url)}"]'
        on_host = [each for each in self.usable if _exactly(each).covers(url)]
        # The path of an HTTPS request is not yet known when its tunnel is refused.
        fitting = [each for each in on_host if each.covers(url)] or on_host
        if not (ways := [f'credentials=["{each.name}"] for {each.url}' for each in fitting[:3]]):
            return f"To ask for it, call shell with {by_host}."
        return f"Call shell with {', or '.join(ways)}, or with {by_host} to use no credential."


def _is_download(request: Request) -> bool:
    if request.method in ("GET", "HEAD"):
        return not request.has_body
    path = request.url.raw_path_qs
    is_plain = not (set("?;#") & set(unquote(path)) or may_climb(path))
    is_git = request.method == "POST" and request.header("content-type") == _GIT_FETCH
    return is_git and is_plain and path.endswith("/git-upload-pack")


def _exactly(credential: Credential) -> Host:
    return Host(name_in(credential.url), credential.url.port)
