"""The manual's examples run, its links lead somewhere, and it names every flag."""

import functools
import os
import re

import pytest
from doc_examples import ROOT, examples, outcomes, refresh

from terrace.cli.main import COMMANDS, main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN = PAGES if os.environ.get("TERRACE_TEST_DOCS") == "all" else PAGES[:1]


@pytest.fixture(scope="module")
def outcomes_of(tmp_path_factory):
    return functools.cache(lambda page: outcomes(page, tmp_path_factory.mktemp(page.stem)))


@pytest.mark.parametrize(
    ("page", "line"),
    [
        pytest.param(page, example.line, id=f"{page.name}:{example.line}")
        for page in RUN
        for example in examples(page)
        if example.directive != "file"
    ],
)
def test_example(outcomes_of, page, line):
    skipped, failure, refreshed = outcomes_of(page)[line]
    if skipped:
        pytest.skip(f"{page.name}:{line}: {skipped}")
    if failure:
        command = f"python tests/doc_examples.py {page.relative_to(ROOT)}"
        pytest.fail(failure + f"\nIf the new output is right, run: {command}" * bool(refreshed))


def test_wrong_examples_fail_and_stale_output_is_rewritten(tmp_path):
    blocks = [
        "```python\nx = 1\n```",
        "```python\nassert x == 2\n```",
        "```sh\nfalse | true\n```",
        "```console\n$ seq 3\n...\n3\n$ echo new\nold\n```",
        "```console\n$ false\n```",
        "<!-- needs: bash, absent_module -->\n```sh\nfalse\n```",
    ]
    (page := tmp_path / "page.md").write_text("\n\n".join(blocks) + "\n")
    found = outcomes(page, tmp_path / "first").values()
    assert [bool(outcome.failure) for outcome in found] == [False, True, True, True, True, False]
    assert [*found][-1].skipped == "needs absent_module"
    refresh(page, tmp_path / "second")
    assert page.read_text() == "\n\n".join(blocks).replace("old", "new") + "\n"


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("command", [module.__name__.rpartition(".")[2] for module in COMMANDS])
def test_a_command_has_examples_and_the_reference_names_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    help, reference = capsys.readouterr().out, (ROOT / "docs" / "cli.md").read_text()
    assert f"examples:\n  terrace {command} " in help
    assert f"## `{command}`" in reference
    flags = re.findall(r"(?m)^  (?:-\w[^,\n]*, )?(--[\w-]+)", help)
    assert "--target" in flags
    assert [flag for flag in flags if not re.search(rf"`{flag}[ `]", reference)] == []
