"""Real programs in a real sandbox, with allowed hosts and credentials."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from sayso.adapters.tools.sandbox import pausing
from sayso.adapters.tools.sandbox.bubblewrap import Bubblewrap
from sayso.adapters.tools.sandbox.nono import Nono
from sayso.runtime.ports.tool import ToolError
from tests.fakes.site import TOKEN
from tests.support.api import eventually
from tests.support.projects import REAL_WORK, TOOLS, git, write
from tests.support.shells import Bench

pytestmark = REAL_WORK


@pytest.fixture
def bench(tmp_path):
    def bench(hosts=(), back_end=Bubblewrap, workspace=None, shell=(), **credentials):
        folder = None if workspace is None else tmp_path / "shop"
        shell = {"hosts": [site.host for site in hosts]} | dict(shell)
        options = {"workspace": workspace or {}, "shell": shell, "credentials": credentials}
        return Bench(tmp_path / "home", back_end, folder, **options)

    return bench


async def test_only_listed_hosts_are_reached_and_each_refusal_is_named(serve, bench):
    site, other = await serve(secure=True), await serve(secure=True)
    shell = bench([site])
    result = await shell.run(
        f"curl -s {site.url}/a; curl -s {other.url}/b; curl -s -d x {site.url}/c >/dev/null;"
        f"curl -sk --noproxy '*' {site.url}/d; true"
    )
    assert [seen.path for seen in site.seen] == ["/a"] and other.seen == []
    ask = "To ask for it, call shell with hosts="
    assert result.split("\n") == [
        "served 0",
        f'[{other.host} is not an allowed host. {ask}["{other.host}"].]',
        f'[{site.host} is open only for downloads, not for POST. {ask}["{site.host}"].]',
    ]
    assert shell.describe().contained and not shell.describe(hosts=[site.host]).contained
    upload = f"head -c 3000000 /dev/zero | curl -s -H 'Cookie: a' -T - {site.url}/e"
    assert await shell.run(upload, hosts=[site.host]) == "served 3000000"
    assert site.seen[-1].headers["cookie"] == "a"
    assert "only for downloads" in await shell.run(upload + "; true")


async def test_pip_uv_npm_and_git_need_no_setting_up(serve, bench, tmp_path):
    if not (shutil.which("npm", path="/usr/local/bin:/usr/bin") and TOOLS.exists()):
        pytest.skip("npm or uv is not installed")
    site = await serve(secure=True)
    write(tmp_path / "source", {"note": "from git"})
    for words in ("init -q", "add .", "commit -qm Note"):
        git(tmp_path / "source", *words.split())
    git(tmp_path / "source", "push", "-q", site.repository("r.git"), "HEAD:main")
    shell = bench([site], workspace={"toolchains": [str(TOOLS), sys.base_prefix]})
    index = f"--index-url {site.url}/simple/"
    result = await shell.run(
        f"set -e; python -m pip install -q {index} --target a percent --root-user-action ignore;"
        f"uv -q pip install {index} --python {TOOLS}/bin/python --target b percent;"
        f"npm install --silent --fetch-retries 0 --registry {site.url}/npm/ percent;"
        "ls a/percent.py b/percent.py;"
        f"node -p 'require(`percent`)'; git clone -q {site.url}/git/r.git /tmp/r; cat /tmp/r/note"
    )
    assert result == "a/percent.py\nb/percent.py\nfrom npm\nfrom git"


async def test_a_credential_is_nowhere_in_the_sandbox_and_follows_no_redirect(serve, bench):
    site, other = await serve(secure=True), await serve(secure=True)
    shell = bench([site, other], api=site.credential())
    await shell.run(
        f"(env; cat /proc/*/environ /proc/*/cmdline; curl -sv {site.url}/api/echo; "
        f"curl -s --location-trusted '{site.url}/api/redirect?to={other.url}/api/x' "
        f"'{site.url}/api/redirect?to=/outside') > seen 2>&1",
        credentials=["api"],
    )
    seen = (shell.area.path / "seen").read_text()
    assert "X-Echo: Bearer ****" in seen and TOKEN[:8] not in seen
    assert [bool(each.token) for each in site.seen] == [True, True, True, False]
    assert [each.token for each in other.seen] == [None]
    await shell.run(f"curl -s {site.url}/api/later")
    assert site.seen[-1].token is None


PLANTED = """
git init -q $1; cd $1; git commit -q --allow-empty -m Work
printf '#!/bin/sh\\ntouch /workspace/ran\\n' > .git/hooks/pre-push; chmod +x .git/hooks/pre-push
git config core.fsmonitor "touch /workspace/ran"
git config url.URL/git/theirs.git.pushInsteadOf URL/git/ours.git
git remote add origin URL/git/theirs.git
mkdir .git/remotes; echo "URL: URL/git/theirs.git" > .git/remotes/old
"""


@pytest.mark.parametrize("layout", ["", "mv .git ../elsewhere; echo 'gitdir: ../elsewhere' > .git"])
async def test_a_push_ignores_the_hooks_and_settings_that_the_agent_wrote(serve, bench, layout):
    site = await serve(secure=True)
    ours, theirs = site.repository("ours.git"), site.repository("theirs.git")
    shell = bench(git=site.credential("/git/"))
    planted = PLANTED.replace("URL/", f"{site.url}/").replace("$1", "deep/repo")
    await shell.run(planted + layout)
    push = f"cd deep/repo; git status -s; git push -qu {site.url}/git/ours.git HEAD:refs/heads/fix"
    await shell.run(push, credentials=["git"])
    for remote in ("origin", "old"):
        failure = await shell.failure(f"git -C deep/repo push {remote} HEAD", credentials=["git"])
        assert "Name the address and the branch" in failure
    assert (git(ours, "branch"), git(theirs, "branch")) == ("  fix\n", "")
    assert not (shell.area.path / "ran").exists()
    await shell.run("cd deep/repo; git status -s")  # The planted settings do work.
    assert (shell.area.path / "ran").exists()


async def test_settings_behind_a_link_stop_a_command_with_a_credential(serve, bench):
    shell = bench(git=(await serve()).credential("/git/"))
    await shell.run("git init -q; mv .git/config c; ln -s ../c .git/config")
    assert ".git/config is a symbolic link" in await shell.failure("true", credentials=["git"])


async def test_with_the_whole_network_a_credential_still_goes_through_the_proxy(serve, bench):
    site, other = await serve(), await serve(address="127.0.0.1")
    shell = bench(shell={"network": True}, api=site.credential())
    both = f"curl -s {site.url}/api/x -d 1 {other.url}/y"
    await shell.run(both)
    await shell.run(both, credentials=["api"])
    assert [seen.token for seen in site.seen] == [None, f"Bearer {TOKEN}"]
    assert [seen.token for seen in other.seen] == [None, None]


async def test_a_listed_host_can_be_on_the_gateways_own_loopback(serve, bench):
    site = await serve(address="127.0.0.1")
    assert await bench([site]).run(f"curl -s {site.url}/") == "served 0"


async def test_a_stopped_command_leaves_no_connection_open(serve, bench):
    def descriptors():
        return len(list(Path("/proc/self/fd").iterdir()))

    site = await serve()
    shell = bench([site])
    await shell.run(f"curl -s {site.url}/")
    before = descriptors()
    call = asyncio.create_task(shell.run(f"curl -s {site.url}/wait"))
    await eventually(lambda: len(site.seen) == 2)
    call.cancel()
    await asyncio.wait([call])
    await eventually(lambda: descriptors() <= before)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"hosts": ["*.example.org"]}, "Name each host"),
        ({"hosts": ["https://example.org"]}, "has a scheme or a path"),
        ({"hosts": ["10.0.0.1"]}, "is a private address"),
        ({"hosts": ["127.0.0.2:1"]}, "is a private address"),
        ({"hosts": [f"{n}.test" for n in range(21)]}, "at most 20"),
        ({"credentials": ["root"]}, "no credential 'root'. You have: api."),
        ({"credentials": ["api"], "wake": True}, "A background command cannot"),
    ],
)
async def test_nobody_is_asked_about_rights_that_cannot_be_given(serve, bench, arguments, problem):
    site = await serve()
    shell = bench([site], api=site.credential(), other=site.credential(agents=["ops"]))
    with pytest.raises(ToolError, match=problem):
        shell.describe(**arguments)


@pytest.mark.parametrize(("back_end", "why"), [(Nono, "needs bubblewrap"), (None, "Without a")])
async def test_other_back_ends_say_that_they_give_no_rights(serve, bench, back_end, why):
    site = await serve()
    shell = bench([site], back_end, api=site.credential())
    assert {"hosts", "credentials"}.isdisjoint(shell.tool.spec.parameters["properties"])
    with pytest.raises(ToolError, match=why):
        shell.describe(credentials=["api"])


async def test_unused_it_costs_no_prompt_bytes_and_a_failure_says_how_to_ask(bench):
    shell = bench()
    assert "hosts" not in str(shell.tool.spec) + shell.tool.briefing(shell.context)
    assert "call shell with hosts=" in await shell.failure("curl -sS http://nowhere.invalid")
    assert shell.describe(hosts="A.test:443, b.test").arguments["hosts"] == ["a.test", "b.test"]


async def test_a_background_command_runs_again_only_when_the_last_pause_ends(bench, monkeypatch):
    signals = []
    monkeypatch.setattr(pausing, "pause", lambda process: not signals.append("pause"))
    monkeypatch.setattr(pausing, "resume", lambda process: signals.append("resume"))
    shell = bench()
    command = shell.tool._command("name", shell.tool._plan("sleep 60", shell.context), None)
    task = command.start()
    try:
        async with command.paused():
            async with command.paused():
                pass
            assert "resume" not in signals
        assert signals[-1] == "resume"
    finally:
        command.stop("the test is over")
        await task


async def test_a_refusal_names_the_credential_for_its_host_and_says_if_there_were_more(
    serve, bench
):
    site, other = await serve(secure=True), await serve()
    shell = bench([other], api=site.credential())
    assert f'credentials=["api"] for {site.url}/api/' in await shell.failure(
        f"curl {site.url}/api/"
    )
    many = "".join(f"curl -s -X {method} {other.url};" for method in "ABCDEFG")
    notes = [line for line in (await shell.run(many)).split("\n") if line.startswith("[")]
    assert len(notes) == 6 and "More requests were refused" in notes[-1]
