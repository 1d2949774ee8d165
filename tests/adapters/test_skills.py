"""Skills, from real folders."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from sayso.adapters.skills import LoadSkill
from sayso.adapters.skills.loader import SkillLoader
from sayso.runtime.core.values import OPERATOR
from sayso.runtime.ports.tool import ToolContext, ToolError
from tests.fakes.model import call, texts
from tests.support.world import allow

CONTEXT = ToolContext("s", 1, OPERATOR, Path("unused"))
CLEAN = (
    "---\nname: tides\ndescription: Tide tables, für Häfen.\n---\nAsk for the port.\nThen look.\n"
)


def put(root, path, content):
    (file := root / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return file


def loader(root):
    return LoadSkill(SkillLoader(root), lambda name, folder, context: folder)


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("tides/SKILL.md", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("repo/skills/other/skill.MD", "\n" + CLEAN.replace("---", "--- ").replace("name", "Name")),
        ("tides/SKILL.md", CLEAN.replace("name: tides\n", "metadata:\n  name: inner\n")),
        ("tides/SKILL.md", CLEAN.replace("Tide tables,", ">\n  Tide tables,\n ")),
        ("tides/SKILL.md", CLEAN.replace("tides\n", "tides\nargument-hint: [port] [day]\n")),
    ],
)
async def test_a_skill_is_read_as_people_save_it(tmp_path, path, content):
    put(tmp_path, path, content)
    assert loader(tmp_path).briefing(CONTEXT).endswith("\n- tides: Tide tables, für Häfen.")
    assert (
        await loader(tmp_path).run({"name": " Tides"}, CONTEXT) == "Ask for the port.\nThen look."
    )


def test_a_broken_skill_is_named_with_its_line_and_the_others_load(tmp_path):
    broken = {
        "bare": ("# Tides", "line 1: the file must start"),
        "open": ("---\nname: a\n", "line 1: this --- has no second"),
        "quote": ('---\nname: b\ndescription: "never\nlicense: x\n---', "line 3: it is not valid"),
        "mute": ("---\nname: c\ndescription:\n---", "line 3: there is no description"),
        "listed": ("---\n\ndescription: [a]\n---", "line 3: the description must be text"),
        "path": ("---\nname: ../up\ndescription: a\n---", "line 2: the name must"),
        "latin": (CLEAN.encode("latin-1"), "line 3: it is not UTF-8"),
        "deep": ("---\na:\n " + "- " * 900 + "\n---", "nested too deeply"),
        "large": (CLEAN + "x" * 2**20, "over 1 MB"),
        "twin": (CLEAN, "tides, is taken"),
    }
    put(tmp_path, "good/SKILL.md", CLEAN.replace("Tide tables,", "Use when: tides,\n "))
    for name, (content, _) in broken.items():
        put(tmp_path, f"{name}/SKILL.md", content)
    found = {c.name: c.problem or c.about for c in SkillLoader(tmp_path).conditions()}
    assert found.pop("tides") == "Use when: tides, für Häfen."
    assert found.keys() == broken.keys()
    assert [found[name] for name, (_, cause) in broken.items() if cause not in found[name]] == []
    assert "No such file" in SkillLoader(tmp_path / "absent").conditions()[0].problem


def test_every_change_shows_at_the_next_use(tmp_path, monkeypatch):
    monkeypatch.setattr("sayso.adapters.skills.loader.SETTLE_SECONDS", -1)  # Stamps alone decide.
    shelf = SkillLoader(root := tmp_path / "skills")
    assert not shelf.skills()
    file = put(root, "group/a/SKILL.md", CLEAN)
    (root / "link").symlink_to(tmp_path / "later")
    assert [(c.name, bool(c.problem)) for c in shelf.conditions()] == [
        ("link", True),
        ("tides", False),
    ]
    assert shelf.skills() is shelf.skills()
    put(tmp_path, "later/SKILL.md", CLEAN.replace("tides", "winds"))
    assert list(shelf.skills()) == ["tides", "winds"]
    file.write_text(CLEAN.replace(" tides", "\xa0waves"))
    assert list(shelf.skills()) == ["waves", "winds"]
    shutil.rmtree(root / "group")
    assert list(shelf.skills()) == ["winds"]


async def test_bundled_files_are_read_and_nothing_outside_them(tmp_path):
    put(tmp_path, "skills/tides/SKILL.md", CLEAN)
    put(tmp_path, "skills/tides/references/ports.md", "Hamburg")
    (tmp_path / "skills/tides/link").symlink_to(outside := put(tmp_path, "private", "x"))
    tool = loader(tmp_path / "skills")
    assert "references/ports.md" in await tool.run({"name": "tides"}, CONTEXT)
    assert await tool.run({"name": "tides", "file": "references/ports.md"}, CONTEXT) == "Hamburg"
    for file in ("../../private", str(outside), "link", "references", "a\0"):
        with pytest.raises(ToolError):
            await tool.run({"name": "tides", "file": file}, CONTEXT)


async def test_a_hundred_skills_add_under_5_kb_and_are_found_by_keyword(tmp_path):
    for number in range(100):
        about = "Helps with 潮汐 and more. " * 30 + f"Topic{number:03}."
        put(tmp_path, f"skill-{number}/SKILL.md", f"---\ndescription: {about}\n---\nBody")
    tool = loader(tmp_path)
    listed = tool.briefing(CONTEXT)
    assert len(json.dumps(listed, ensure_ascii=False).encode()) + tool.spec.size < 5000
    assert all(f"skill-{number}" in listed for number in range(100))
    assert "\n- skill-42: " in await tool.run({"name": "topic042"}, CONTEXT)
    with pytest.raises(ToolError, match="No working skill"):
        await tool.run({"name": "baking"}, CONTEXT)


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
async def test_a_skill_is_picked_up_while_running_and_its_script_runs_in_the_sandbox(world):
    api = await world.start(skills_dir="skills", shell={}, guard=[allow("shell")])
    file = put(world.folder, "elsewhere/SKILL.md", CLEAN)
    put(world.folder, "elsewhere/scripts/high.sh", "echo high at noon")
    put(world.folder, "skills/bad/SKILL.md", "---\nname: bad\ndescription: 'open\n---")
    (world.folder / "skills/linked").symlink_to(file.parent)
    command = "sh /skills/tides/scripts/high.sh; ls /skills; touch /skills/tides/new"
    world.model.on("go", call("load_skill", name="tides"), call("shell", command=command), "done")
    await api.chat("go")
    assert len({texts(request, "system")[0] for request in world.model.requests}) == 1
    assert "- tides: Tide tables" in texts(world.model.requests[0], "system")[0]
    loaded, ran = texts(world.model.requests[-1], "tool")
    assert "relative to /skills/tides" in loaded and "Ask for the port." in loaded
    assert "high at noon\ntides\n" in ran and "Read-only" in ran
    parts = {p["name"]: p["problem"] for p in (await api.data("GET", "/api/v1/tools"))["parts"]}
    assert "bad/SKILL.md, line 3" in parts["bad"] and parts["tides"] is None
    assert (await api.data("GET", "/readyz"))["skills"].startswith("1 broken")

    file.write_text(CLEAN.replace("Tide tables", "Tide charts!"))
    await api.chat("hi")
    assert "- tides: Tide charts!" in texts(world.model.requests[-1], "system")[0]


async def test_a_skill_may_link_to_a_file_of_another_skill_and_to_nothing_else(tmp_path):
    put(root := tmp_path / "skills", "tides/SKILL.md", CLEAN)
    put(root, "ports/SKILL.md", CLEAN.replace("tides", "ports"))
    put(root, "ports/list.md", "Kiel")
    put(root, "notes.md", "not a skill's")
    (root / "tides/linked.md").symlink_to("../ports/list.md")
    for file in ("../ports/list.md", "linked.md"):
        assert await loader(root).run({"name": "tides", "file": file}, CONTEXT) == "Kiel"
    with pytest.raises(ToolError, match="has no file"):
        await loader(root).run({"name": "tides", "file": "../notes.md"}, CONTEXT)


async def test_only_a_person_starts_a_manual_skill(tmp_path):
    put(
        tmp_path,
        "tides/SKILL.md",
        CLEAN.replace("tides\n", "tides\ndisable-model-invocation: true\n"),
    )
    put(tmp_path, "ports/SKILL.md", CLEAN.replace("tides", "ports"))
    tool = loader(tmp_path)
    for typed in ("", "what are the tides?", "see docs/tides"):
        context = replace(CONTEXT, typed=typed)
        assert "tides" not in tool.briefing(context) + await tool.run({"name": "tide"}, context)
        for arguments in ({"name": "tides"}, {"name": "ports", "file": "../tides/SKILL.md"}):
            with pytest.raises(ToolError, match="Only a person"):
                await tool.run(arguments, context)
    for typed in ("Use the Tides skill.", "/tides Kiel"):
        context = replace(CONTEXT, typed=typed)
        assert "- tides:" in tool.briefing(context)
        assert (await tool.run({"name": "tides"}, context)).startswith("Ask for the port")
