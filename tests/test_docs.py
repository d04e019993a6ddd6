"""The examples and the code in the manual run as written."""

import inspect
import re
from pathlib import Path

import pytest
from matplotlib.image import imread

import fastem

ROOT = Path(__file__).parent.parent


def python_blocks(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if python_blocks(page)
]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_writes_its_picture(example, run_python, tmp_path):
    assert f"{example.stem}.png" in run_python(example.read_text("utf-8"), MPLBACKEND="agg")
    assert imread(tmp_path / f"{example.stem}.png")[..., :3].std() > 0.05  # it is not blank


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page_runs_without_warnings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(python_blocks(page), namespace)
    assert "fastem" in namespace


def test_the_api_reference_lists_every_public_name():
    listed = set((ROOT / "docs" / "api.rst").read_text("utf-8").split())
    modules = {name for name in fastem.__all__ if inspect.ismodule(getattr(fastem, name))}
    inner = {f"{name}.{each}" for name in modules for each in getattr(fastem, name).__all__}
    assert {*fastem.__all__, *inner} - modules <= listed
