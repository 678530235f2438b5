import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pyro_rbm
from pyro_rbm.__main__ import main

PACKAGE = Path(pyro_rbm.__file__).parent
ARCHITECTURE = (Path(__file__).parents[1] / "docs/architecture.md").read_text("utf-8").split("\n## ")[0]
ORDER = [
    name
    for row in re.findall(r"^\| (`.*?) \|", ARCHITECTURE, re.MULTILINE)
    for name in re.findall(r"`(\w+)", row)
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (
                f"{source}.{a.name}" if f"{source}.{a.name}" in MODULES else source for a in node.names
            )


def test_imports_run_one_way():
    inner = MODULES.keys() - {"pyro_rbm", "pyro_rbm.__main__"}
    graph = {module: {name for name in imports(module) if name in MODULES} for module in inner}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    upward = [
        (module, name)
        for module, names in graph.items()
        for name in names
        if name == "pyro_rbm" or ORDER.index(name.split(".")[1]) > ORDER.index(module.split(".")[1])
    ]
    assert upward == []


def test_one_file_imports_arviz():
    assert [m for m in MODULES if any(name.startswith("arviz") for name in imports(m))] == [
        "pyro_rbm.diagnostics.bridge"
    ]


def test_importing_loads_no_heavy_library():
    code = "import sys, pyro; before = set(sys.modules); import pyro_rbm; print(*set(sys.modules) - before)"
    loaded = {
        name.split(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert "pyro_rbm" in loaded
    assert not loaded & {"arviz", "matplotlib", "sklearn", "numba", "triton", "pandas", "scipy", "xarray"}


def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pyro_rbm", "--figure", str(tmp_path / "demo.png")])
    main()
    output = capsys.readouterr().out
    assert float(re.search(r"log-likelihood: (\S+)", output)[1]) > -20  # independent pixels score -24
    assert "burn-in" in output.lower()
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
