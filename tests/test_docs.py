"""The manual's examples and tutorials run, its links resolve, and docstrings are right."""

import ast
import doctest
import importlib
import inspect
import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest

import gpu_pe
from gpu_pe.cli.main import build_parser, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "gpu_pe").rglob("*.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]
TUTORIALS = [page for page in PAGES if page.name.startswith("tutorial-")]
parametrize_pages = partial(pytest.mark.parametrize, "page", ids=lambda page: page.name)
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


def read_code_blocks(page):
    return CODE_BLOCK.findall(page.read_text(encoding="utf-8"))


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_numbers(text):
    return set(re.findall(r"-?\d+(?:[.,]\d+)*", text))


def run_command(line, monkeypatch):
    match shlex.split(line, comments=True):
        case ["cd", directory]:
            monkeypatch.chdir(directory)
        case ["python", script, *arguments]:
            monkeypatch.setattr(sys, "argv", [script, *arguments])
            runpy.run_path(str(ROOT / script), run_name="__main__")
        case ["gpu-pe", *arguments]:
            assert main(arguments) == 0, line
        case _:
            pytest.fail(f"unsupported command in a tutorial: {line}")


@parametrize_pages(argvalues=[page for page in PAGES if page not in TUTORIALS])
def test_python_runs_and_commands_parse(page):
    namespace = {"__name__": "manual"}
    for language, block in read_code_blocks(page):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        elif language in ("sh", "console"):
            for line in re.findall(r"^(?:\$ |\.venv/bin/)?gpu-pe (.*)", block, re.M):
                assert build_parser().parse_args(shlex.split(line, comments=True)).run


@parametrize_pages(argvalues=TUTORIALS)
def test_tutorial_runs_and_prints_its_quoted_numbers(page, monkeypatch, capsys):
    namespace, output = {"__name__": "manual"}, ""
    for language, block in read_code_blocks(page):
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        elif language == "sh":
            for line in block.splitlines():
                run_command(line, monkeypatch)
            output = capsys.readouterr().out
        else:
            assert find_numbers(block) <= find_numbers(output), output


@parametrize_pages(argvalues=PAGES)
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in read_anchors(target), f"{path}#{anchor}"


def test_readme_links_to_every_page():
    readme = read_prose(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_docstrings(name):
    assert doctest.testmod(importlib.import_module(name)).failed == 0


@pytest.mark.parametrize("name", gpu_pe.__all__)
def test_a_public_name_is_documented(name):
    # From the source, since a dataclass or a named tuple without a docstring generates one.
    definition = ast.parse(inspect.getsource(getattr(gpu_pe, name))).body[0]
    assert ast.get_docstring(definition)
    assert f"`{name}" in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
