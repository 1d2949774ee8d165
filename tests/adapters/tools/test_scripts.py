"""Which workspace files a command's approval is bound to."""

import pytest

from sayso.adapters.tools import scripts
from sayso.adapters.tools.confinement import Protected
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports.tool import ToolContext, ToolError

FILES = "job.sh job.py app.js pre.js Makefile other.mk package.json data.csv sub/run sub/Makefile"
FILES += " m.sql main.go sub/x.sh"


def pins(command, context):
    return scripts.pins(command, context, Protected([context.workspace / ".env"]))


@pytest.fixture
def context(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in FILES.split():
        (tmp_path / name).write_text(name)
    (tmp_path / "sub/run").chmod(0o755)
    (tmp_path / "link.sh").symlink_to("job.sh")
    return ToolContext("s", 1, OPERATOR, tmp_path)


@pytest.mark.parametrize(
    ("command", "bound"),
    [
        ("bash job.sh data.csv", "job.sh"),
        ("sh -eu -o pipefail /workspace/job.sh", "job.sh"),
        ("bash link.sh", "job.sh"),
        ("./job.sh data.csv", "job.sh"),
        ("chmod +x job.sh && timeout 5 ./job.sh", "job.sh"),
        (". ./job.sh; source 'job.sh'", "job.sh"),
        ("bash -c 'echo $(bash job.sh)'", "job.sh"),
        ("bash < job.sh", "job.sh"),
        ("cat job.sh | sh", "job.sh"),
        ('for f in j*.sh; do bash "$f"; done', "job.sh"),
        ("PATH=.:$PATH job.sh", "job.sh"),
        ("A=1 /usr/bin/python3.12 -W ignore -u job.py data.csv > out", "job.py"),
        ("sudo -u me env python job.py ./data.csv", "job.py"),
        ("python -m job data.csv", "job.py"),
        ("uv run job.py data.csv", "job.py"),
        ("uv run --with x python job.py", "job.py"),
        ("node -r ./pre.js app data.csv", "app.js pre.js"),
        ("cd sub && ./run ../data.csv", "sub/run"),
        ("nohup sub/run &", "sub/run"),
        ("make -j4 deploy", "Makefile"),
        ("make -C sub", "sub/Makefile"),
        ("make --file=other.mk", "other.mk"),
        ("make -sC sub", "sub/Makefile"),
        ("make -sf other.mk", "other.mk"),
        ("pytest -q job.py::test_a data.csv", "job.py"),
        ("python3 -m cProfile -o data.csv job.py", "job.py"),
        ("python3 -m unittest job", "job.py"),
        ("python -mjob", "job.py"),
        ("uv -q run python -m job", "job.py"),
        ("uv --directory sub run bash x.sh", "sub/x.sh"),
        ("node --env-file data.csv app.js", "app.js"),
        ("node .", "package.json"),
        ("go run .", "main.go"),
        ("sqlite3 data.csv < m.sql", "m.sql"),
        ("find sub -name 'x*.sh' -exec bash {} ';'", "sub/x.sh"),
        ("git add job.py && grep x app.js", ""),
        ("npm test", "package.json"),
        ("wc -l data.csv job.sh", ""),
        ("timeout 5 cat ./data.csv", ""),
        ("python -c 'print(1)' data.csv", ""),
        ("awk '{print $1}' data.csv | sort", ""),
        ("bash /etc/profile ../outside.sh", ""),
    ],
)
def test_scripts_count_and_data_does_not(context, command, bound):
    assert sorted(pin.path for pin in pins(command, context) if pin.digest) == bound.split()


@pytest.mark.parametrize(
    ("command", "planted"),
    [("make", "GNUmakefile"), ("python -m pytest", "pytest.py"), ("./new", "new")],
)
def test_a_script_that_is_not_there_yet_counts(context, command, planted):
    assert (planted, None) in [(pin.path, pin.digest) for pin in pins(command, context)]


def test_too_many_scripts_are_refused(context):
    for number in range(scripts.MAX_SCRIPTS + 1):
        (context.workspace / f"{number}.bash").touch()
    with pytest.raises(ToolError, match="too many"):
        pins("bash *.bash", context)


def test_sayso_s_own_files_are_not_read_for_a_card(context):
    (context.workspace / ".env").write_text("PASSWORD=not-masked")
    assert ".env" not in [pin.path for pin in pins("source .env", context)]
