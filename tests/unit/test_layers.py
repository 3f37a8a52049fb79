"""No folder imports from one above it, in the order that docs/architecture.md lists them."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TABLE = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("\n## ")[0]
CELLS = [line.split("|")[1] for line in TABLE.splitlines() if line.startswith("| `")]
LAYERS = [name for cell in CELLS for name in re.findall(r"`(\w+)", cell)]
MODULES = [p.relative_to(ROOT) for p in sorted((ROOT / "numpyro_mmd").rglob("*.py"))]


def imported(path):
    """The layers of the package that a module imports from."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.parts))
            for name in node.names:
                package, layer, *_ = f"{base}.{name.name}".split(".")
                if package == "numpyro_mmd" and not layer.startswith("__"):
                    yield layer


@pytest.mark.parametrize("layer", sorted({Path(p.parts[1]).stem for p in MODULES} - {"__init__"}))
def test_a_layer_imports_only_from_those_below_it(layer):
    below = LAYERS[LAYERS.index(layer) :]
    for path in (p for p in MODULES if Path(p.parts[1]).stem == layer):
        assert not set(imported(path)) - set(below), path
