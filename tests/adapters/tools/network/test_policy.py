"""The settings for hosts and credentials, and the decisions about requests. Nothing is dialled."""

import base64

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from sayso import config
from sayso.adapters.tools.network.credentials import Credential
from sayso.adapters.tools.network.masking import ByteMask
from sayso.adapters.tools.network.policy import Policy, Refusal, Request
from sayso.config.loader import SettingsError
from sayso.runtime.core.hosts import Host
from tests.support.world import toml

TOKEN = "tok-0123456789"
GIT = [("content-type", "application/x-git-upload-pack-request"), ("content-length", "9")]


def hosts(*names):
    return [Host.parse(name) for name in names]


def credential(url="https://api.test/v1/", name="api", **more):
    facts = {"header": "Authorization", "value": f"Bearer {TOKEN}", "secrets": [TOKEN]}
    return Credential(name=name, url=URL(url), tenants=["default"], **facts | more)


def permit(policy, method, url, headers=()):
    return policy.permit(Request(method, URL(url, encoded=True), list(headers)))


def load(tmp_path, **tables):
    (file := tmp_path / "sayso.toml").write_text(
        "".join(f"{key} = {toml(value)}\n" for key, value in tables.items())
    )
    return config.load(file, {})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" PyPI.org. ", "pypi.org"),
        ("*.Example.org:8443", "*.example.org:8443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("[0:0::1]:80", "[::1]:80"),
        ("build_box", "build_box"),
    ],
)
def test_a_host_is_read_as_people_type_it(tmp_path, typed, meant):
    assert load(tmp_path, shell={"hosts": [typed]}).shell.hosts == [meant]


@pytest.mark.parametrize(
    "typed",
    "* https://a.test a.test/x a.*.test a..test a.test:0 a.test:70000 a.test:x u@a.test *.10.0.0.1 "
    "10.0.0.0/8 300.1.1.1 2130706433 a.test,b.test ::1".split(),
)
def test_a_malformed_host_stops_the_start_and_names_its_key(tmp_path, typed):
    with pytest.raises(SettingsError, match=r"shell\.hosts"):
        load(tmp_path, shell={"hosts": ["fine.test", typed]})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"url": "api.test/v1"}, "url"),
        ({"url": "ftp://api.test/"}, "url"),
        ({"url": "https://*.api.test/"}, "url"),
        ({"url": f"https://me:{TOKEN}@api.test/"}, "url"),
        ({"url": f"https://api.test/?key={TOKEN}"}, "url"),
        ({"header": "X-Key: 1"}, "header"),
        ({"header": "Host"}, "header"),
        ({"value": f"{TOKEN}\nX-More: 1"}, "value"),
        ({"value": "Bearer $TICKETS_TOKEN"}, "value"),
        ({"value": "Bearer "}, "value"),
        ({"value": "Bearer short"}, "value"),
        ({"methods": ["GET", "FETCH"]}, "methods"),
        ({"methods": []}, "methods"),
        ({"username": "a:b"}, "username"),
    ],
)
def test_a_malformed_credential_stops_the_start_and_names_its_key(tmp_path, change, named):
    entry = {"url": "https://api.test/", "value": TOKEN} | change
    with pytest.raises(SettingsError, match=rf"credentials\.api.*{named}") as raised:
        load(tmp_path, credentials={"api": entry})
    assert TOKEN not in str(raised.value)


def test_basic_authentication_is_masked_in_both_forms(tmp_path):
    encoded = base64.b64encode(f"bot:{TOKEN}".encode()).decode()
    for entry in ({"username": "bot", "value": TOKEN}, {"value": f"Basic {encoded}"}):
        loaded = load(tmp_path, credentials={"api": {"url": "https://api.test"} | entry})
        assert loaded.credentials["api"].header_value == f"Basic {encoded}"
        assert {TOKEN, encoded} <= set(loaded.secrets) and TOKEN not in str(loaded.policy)


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://a.test/x", True),
        ("http://a.test./x", True),
        ("https://a.test:8443/", False),
        ("https://xa.test/", False),
        ("https://x.a.test/", False),
        ("https://x.y.b.test/", True),
        ("https://b.test/", False),
        ("https://xb.test/", False),
        ("https://c.test:8443/", True),
        ("https://c.test/", False),
    ],
)
def test_a_listed_host_covers_only_its_name_and_port(url, is_allowed):
    policy = Policy(listed=hosts("a.test", "*.b.test", "c.test:8443"))
    if is_allowed:
        assert permit(policy, "GET", url).headers == []
    else:
        with pytest.raises(Refusal, match="is not an allowed host"):
            permit(policy, "GET", url)


@pytest.mark.parametrize(
    ("method", "path", "headers"),
    [
        ("PUT", "/package", []),
        ("POST", "/r.git/git-receive-pack", GIT),
        ("POST", "/r.git/git-upload-pack", [("content-type", "multipart/form-data")]),
        ("POST", "/upload?x=/git-upload-pack", GIT),
        ("POST", "/upload;/git-upload-pack", GIT),
        ("POST", "/upload%3f/git-upload-pack", GIT),
        ("GET", "/", [("content-length", "5")]),
        ("GET", "/", [("transfer-encoding", "chunked")]),
    ],
)
def test_a_listed_host_is_open_only_for_downloads(method, path, headers):
    listed = hosts("a.test")
    with pytest.raises(Refusal, match="only for downloads"):
        permit(Policy(listed=listed), method, f"https://a.test{path}", headers)
    assert permit(Policy(opened=listed), method, f"https://a.test{path}", headers)


def test_a_download_carries_no_token_of_its_own():
    own = [(name, "x") for name in ("authorization", "cookie", "private-token", "x-api-key")]
    url = "https://a.test/r.git/git-upload-pack"
    assert permit(Policy(listed=hosts("a.test")), "POST", url, GIT + own).headers == GIT


@pytest.mark.parametrize(
    "url",
    [
        "http://api.test:443/v1/x",
        "https://api.test/v1",
        "https://api.test/v10/x",
        "https://api.test/V1/x",
        "https://api.test/v1/../admin",
        "https://api.test/v1/%2e%2E/admin",
        "https://api.test/v1/%252e%252e/admin",
        "https://api.test/v1/..%2fadmin",
        "https://api.test/v1/x%5c..%5c..%5cadmin",
        "https://api.test/v1/..;/admin",
        "https://api.test/admin?/v1/",
    ],
)
def test_a_credential_is_added_only_under_its_address(url):
    policy = Policy(credentials=[credential()])
    assert permit(policy, "POST", "https://api.test/v1/a%2Fb/v1..v2?x=../").credential
    with pytest.raises(Refusal, match="is not under"):
        permit(policy, "GET", url)
    also_open = Policy(credentials=[credential()], opened=hosts("api.test"))
    assert permit(also_open, "GET", url).headers == []


def test_the_narrowest_credential_is_used_and_only_for_its_methods():
    reading, all_of_it = credential(name="read", methods=["GET"]), credential("https://api.test")
    both, url = Policy(credentials=[all_of_it, reading]), "https://api.test/v1/x"
    assert permit(both, "GET", url).credential is reading
    assert permit(both, "PUT", url).credential is all_of_it
    for policy, method in ((Policy(credentials=[reading]), "PUT"), (both, "TRACE")):
        with pytest.raises(Refusal, match=f"is not for {method}"):
            permit(policy, method, url)
    tricks = ["authorization", "x-http-method-override", "x_original_url", "range"]
    sent = permit(both, "GET", url, [(name, "x") for name in tricks]).headers
    assert sent == [("Authorization", f"Bearer {TOKEN}")]


@pytest.mark.parametrize(
    ("url", "address", "may_dial"),
    [
        ("https://inside.test/", "10.0.0.5", True),
        ("https://inside.test:8443/", "10.0.0.5", False),
        ("https://api.test/", "10.0.0.6", True),
        ("https://x.wild.test/", "10.0.0.7", False),
        ("https://x.wild.test/", "93.184.216.34", True),
        ("https://asked.test/", "169.254.169.254", False),
        ("https://asked.test/", "::ffff:127.0.0.1", False),
        ("https://asked.test/", "192.168.7.1", True),
    ],
)
def test_a_private_address_must_be_named_by_the_settings(url, address, may_dial):
    policy = Policy(
        listed=hosts("inside.test", "*.wild.test"),
        opened=hosts("asked.test", "inside.test:8443"),
        credentials=[credential()],
        private=["192.168.7.0/24"],
    )
    assert policy.may_dial(URL(url), address) == may_dial


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([TOKEN, TOKEN[:5], "t", "x"])), st.integers(1, 20))
def test_a_secret_is_masked_wherever_the_stream_is_cut(parts, size):
    data, mask = "".join(parts).encode(), ByteMask([TOKEN])
    masked = b"".join(mask.feed(data[at : at + size]) for at in range(0, len(data), size))
    assert masked + mask.held == data.replace(TOKEN.encode(), b"*" * len(TOKEN))


def test_a_later_download_cannot_fetch_an_echo_in_pieces():
    policy = Policy(listed=hosts("api.test", "other.test"), known=[credential()])
    piece = [("range", "bytes=0-3")]
    assert permit(policy, "GET", "https://api.test/log", piece).headers == []
    assert permit(policy, "GET", "https://other.test/log", piece).headers == piece


@pytest.mark.parametrize(
    "value",
    ["Token token=KEY", 'Token token="KEY", realm=production', "sso-key me:KEY", "OAuth2 KEY"],
)
def test_a_key_is_masked_without_the_words_around_it(tmp_path, value):
    key = "k3y+0123456789"
    entry = {"url": "https://api.test/", "value": value.replace("KEY", key)}
    mask = ByteMask(load(tmp_path, credentials={"api": entry}).credentials["api"].secrets)
    for echo in (key, key.replace("+", "\\u002B")):
        assert mask.mask(f"production {echo}".encode()) == b"production " + b"*" * len(echo)
