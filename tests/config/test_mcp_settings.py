"""[mcp.NAME], and the JSON files of other programs."""

import json

import pytest

from sayso import config

VS_CODE = """\ufeff{
  // As the editor lets people write it.
  "inputs": [{"id": "desk-key", "type": "promptString"}],
  "servers": {
    "io.example/Desk": {
      "type": "stdio", /* "disabled": true, */
      "command": "desk",
      "args": ["${workspaceFolder}/a,]", 8080, "${UNSET:-spare}",],
      "env": {"DESK_KEY": "${input:desk-key}", "DEBUG": true, "GONE": null},
      "envFile": "${workspaceFolder}/desk.env",
      "autoApprove": ["*"], "trust_hints": true,
    },
    "far": {"type": "SSE", "url": "http://127.0.0.1:1/sse", "headers": {"X-Api-Key": "${env:FAR}"}},
    "line": {"command": "npx -y 'some server'"},
    "resting": {"command": "${UNSET}", "disabled": true},
    "unwanted": {"command": "${UNSET}"},
  },
}""".replace("\n", "\r\n")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".vscode").mkdir()

    def load(toml="", servers=None, **variables):
        if servers is not None:
            text = servers if isinstance(servers, str) else json.dumps({"mcpServers": servers})
            (tmp_path / ".vscode/mcp.json").write_text(text)
            toml = f'mcp_file = ".vscode/mcp.json"\n{toml}'
        (tmp_path / "sayso.toml").write_text(toml)
        return config.load(tmp_path / "sayso.toml", variables)

    return load


def test_another_programs_file_is_read_as_written_and_grants_no_trust(load, tmp_path):
    (tmp_path / "desk.env").write_text("REGION=north\nDEBUG=overruled")
    added = "[mcp.far]\nTrust_Hints = true\n[mcp.unwanted]\nenabled = false"
    settings = load(added, VS_CODE, DESK_KEY="desks-secret", FAR="far-secret")
    desk, far, line = (settings.mcp[name] for name in ("io_example_Desk", "far", "line"))
    assert desk.args == [f"{tmp_path}/a,]", "8080", "spare"] and desk.cwd == tmp_path
    assert desk.env == {"DESK_KEY": "desks-secret", "DEBUG": "true", "REGION": "north"}
    assert (desk.trust_hints, far.trust_hints, far.transport) == (False, True, "sse")
    assert (line.command, line.args) == ("npx", ["-y", "some server"])
    assert not settings.mcp["resting"].enabled and not settings.mcp["unwanted"].enabled
    assert {"desks-secret", "far-secret"} <= set(settings.secrets)


def test_secrets_are_found_wherever_servers_take_them(load):
    args = [
        "--api-key=one",
        "--token",
        "two",
        "postgres://me:three@db/x",
        "A: Bearer four",
        "plain",
    ]
    servers = {
        "a": {"command": "a", "args": args, "env": {"PASSWORD": "five", "HOST": "plain"}},
        "b": {
            "url": "http://127.0.0.1:1/?api_key=six",
            "headers": {"Authorization": "Basic seven"},
        },
    }
    found = set(load("", servers).secrets) - {""}
    assert found == {"one", "two", "three", "four", "five", "six", "seven"}


@pytest.mark.parametrize(
    ("toml", "servers", "words"),
    [
        ("[mcp.a]", None, "mcp.a: give either a command"),
        ('[mcp.a__b]\ncommand = "a"', None, "mcp.a__b: choose a name"),
        ('[mcp.a]\ncommand = "a"\nheaders = {a = "b"}', None, "headers does not go with command"),
        ('[mcp.a]\nurl = "http://a"\nheaders = {a = "b\\nc"}', None, "header 'a' holds an unusual"),
        ('[mcp.a]\nurl = "http://a"\noauth.client_id = "b"', None, "both client_id and issuer"),
        ('mcp_file = "none.json"', None, "none.json: No such file"),
        ("", '{ // a\n"mcpServers": {\n"a" {}}}', "mcp.json: not valid JSON: .* line 3"),
        ("", "[]", 'no "mcpServers"'),
        ("", "[" * 5000, "nested too deeply"),
        ("", '"' + '\\"' * 500_000, "not valid JSON: Unterminated string"),
        ("", '{"servers": {"a": {"command": "a"}, "a": {}}}', "'a' is given twice"),
        ("", {"a b": {"command": "a"}, "a.b": {"command": "a"}}, "'a.b' needs a name of its own"),
        ("", {"a": {"command": "a", "args": "-x"}}, r"mcp.json: a.args: .* valid list"),
        ("", {"a": {"command": "${env:UNSET}"}}, r"a: UNSET is not set.*\[mcp.a\] with enabled"),
        ("[mcp.a]\ntrust_hint = true", {"a": {"command": "a"}}, "Did you mean trust_hints"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_names_its_file_and_its_cause(load, toml, servers, words):
    with pytest.raises(config.SettingsError, match=words):
        load(toml, servers)


@pytest.mark.parametrize(
    ("keys", "enabled"),
    [
        ({"enabled": "false"}, False),
        ({"enabled": 0}, False),
        ({"disabled": "true"}, False),
        ({"disabled": "false"}, True),
    ],
)
def test_a_switch_means_what_it_says_also_in_quotes(load, keys, enabled):
    assert load(servers={"git": {"command": "git", **keys}}).mcp["git"].enabled is enabled


@pytest.mark.parametrize(
    ("toml", "keys", "fault"),
    [
        ("", {"enabled": "never"}, "git.enabled: 'never' is neither true nor false"),
        ("[mcp.Git]\nenabled = false", {}, r"no server 'Git'. Write \[mcp.git\]"),
        ("", {"disabledTools": ["push"]}, "list the tools to offer"),
    ],
)
def test_a_restriction_is_never_dropped_silently(load, toml, keys, fault):
    with pytest.raises(config.SettingsError, match=fault):
        load(toml, {"git": {"command": "git", **keys}})


def test_included_tools_and_references_in_an_env_file_hold(load, tmp_path):
    (tmp_path / "git.env").write_text("TOKEN=${OUTER}")
    entry = {"command": "git", "includeTools": ["log"], "envFile": "git.env"}
    server = load(servers={"git": entry}, OUTER="outer").mcp["git"]
    assert (server.tools, server.env) == (["log"], {"TOKEN": "outer"})
