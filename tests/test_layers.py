"""The rules of docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from tests.estimators import CLASSES, make

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parent.parent
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text("utf-8")
    for path in ROOT.glob("fastem/**/*.py")
    if path.stem != "__init__"
}


def imported(source):
    """The dotted name of everything imported, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


USES = {
    module: {each for name in imported(source) for each in (name, name.rpartition(".")[0])}
    & SOURCES.keys()
    for module, source in SOURCES.items()
}


def test_imports_point_down_the_table():
    manual = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE)
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for module, used in USES.items():
        own = depths[module.split(".")[1]]
        assert [name for name in used if depths[name.split(".")[1]] < own] == [], module


def test_imports_form_no_cycle():
    assert len([*graphlib.TopologicalSorter(USES).static_order()]) == len(SOURCES)


def test_scikit_learns_private_names_are_in_one_file():
    def is_private(name):
        return name.startswith("sklearn") and "._" in name

    found = {
        module
        for module, source in SOURCES.items()
        if any(map(is_private, imported(source)))
        or re.search(r"_parameter_constraints|_validate_params|_sklearn_output", source)
    }
    assert found == {"fastem._estimators.sklearn_private"}


def test_no_function_takes_an_estimator_of_unknown_type():
    assert [module for module, source in SOURCES.items() if "estimator: Any" in source] == []


@pytest.mark.parametrize("name", CLASSES)
def test_an_estimator_has_at_most_three_bases_of_ours(name):
    bases = type(make(name)).__mro__[1:]
    assert sum(base.__module__.startswith("fastem") for base in bases) <= 3
