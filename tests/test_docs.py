"""The manual's links lead somewhere, and its reference covers the whole interface."""

import re
import sys
from types import ModuleType

import pytest
from helpers import ROOT, output

import stepstats
from stepstats.cli.main import app
from stepstats.formats import readers

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = ROOT / "docs" / "reference"
ARCHITECTURE = ROOT / "docs" / "architecture.md"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them: lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def options_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def spellings(command):
    """The names of each option, such as -o and --out. A flag's opposite is an option of its own."""
    options = [each for each in command.params if each.param_type_name == "option"]
    return [set(names) for each in options for names in (each.opts, each.secondary_opts) if names]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {target for target, _ in links(readme)}


def test_pages_that_the_code_names_exist():
    folders = [ROOT / name for name in ("src", "benchmarks", "examples", "web/src")]
    endings = (".py", ".proto", ".ts", ".tsx")
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in endings]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


@pytest.mark.parametrize("name", app.commands)
def test_each_command_has_a_section_with_its_options(name):
    page = (REFERENCE / "commands.md").read_text()
    section = page.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert f"stepstats {name} " in section
    documented, real = options_in(section), spellings(app.commands[name])
    assert not [names for names in real if not names & documented]
    assert documented <= set().union(*real)


def test_the_help_cuts_no_commands_description_short():
    assert "...\n" not in output("--help").partition("Commands:")[2]


def test_the_reference_has_every_spelling_of_every_option():
    documented = options_in((REFERENCE / "commands.md").read_text())
    for command in (app, *app.commands.values()):
        assert set().union(*spellings(command)) <= documented


@pytest.mark.parametrize("name", stepstats.__all__)
def test_the_reference_has_every_public_name(name):
    assert re.search(rf"`(stepstats\.)?{name}[`(]", (REFERENCE / "python.md").read_text())


def test_the_manual_has_every_public_member():
    trace = stepstats.load(ROOT / "tests" / "fixtures" / "traces" / "runmetadata.pb")
    manual = (REFERENCE / "python.md").read_text() + (ROOT / "docs" / "tables.md").read_text()
    named = set(re.findall(r"(?:`|## |trace\.)(\w+)", manual))
    members = {*dir(trace), *dir(stepstats.Recorder()), *dir(stepstats.summary(trace))}
    assert {name for name in members - set(dir(dict)) if name[0] != "_"} <= named


def test_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", prose(ARCHITECTURE))
    homes = (ROOT, ROOT / "src", ROOT / "src" / "stepstats")
    assert named
    assert not [name for name in named if not any((home / name).exists() for home in homes)]


def test_the_architecture_pages_format_works_as_one_module_and_one_line(tmp_path, monkeypatch):
    module = ModuleType("op_log")
    exec(re.findall(r"```python\n(.*?)```", ARCHITECTURE.read_text(), re.DOTALL)[0], vars(module))
    monkeypatch.setitem(sys.modules, "op_log", module)
    monkeypatch.setitem(readers.READERS, "op_log", None)
    (tmp_path / "log").write_text("op,start_ns,duration_ns\nmatmul,0,70\nrelu,70,30\n")
    summary = stepstats.summary(stepstats.load(tmp_path / "log"))
    assert (summary["format"], summary["step_ns"]) == ("op log", 100)
    assert [(op["name"], op["time_ns"]) for op in summary["top_ops"]] == [
        ("matmul", 70),
        ("relu", 30),
    ]
