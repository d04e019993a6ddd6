"""Imports point down the table in docs/architecture.md."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_imports_point_one_way():
    manual = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| (`\w+(?:\.py|/)`.*?) \|", manual, re.MULTILINE)
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in ROOT.glob("fastem/**/*.py"):
        own = path.relative_to(ROOT / "fastem").parts[0].removesuffix(".py")
        used = re.findall(r"from fastem(?:\.| import )(\w+)", path.read_text("utf-8"))
        assert own == "__init__" or all(depths[name] >= depths[own] for name in used), path
