"""The course runs, solutions included, and is committed ready to read. The notebooks hold their own checks."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

FOLDER = Path(__file__).parents[1] / "tutorials"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
SOLUTION = re.compile(r"<details>.*?^```python\n(.*?)^```\n\n</details>", re.DOTALL | re.MULTILINE)

every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def sources(path, kind):
    return ["".join(cell["source"]) for cell in cells(path, kind)]


def programs(path):
    """The code cells, and then the solutions' code."""
    solutions = [code for text in sources(path, "markdown") for code in SOLUTION.findall(text)]
    return sources(path, "code") + solutions


@pytest.fixture
def restored_globals():
    dtype = torch.get_default_dtype()
    with plt.rc_context():
        yield
    torch.set_default_dtype(dtype)
    plt.close("all")


@every_notebook
@pytest.mark.usefixtures("restored_globals")
def test_cells_and_solutions_run(path):
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(programs(path), 1):
        try:
            exec(compile(code, f"{path.name}, cell {number}", "exec"), namespace)
        except Exception as error:
            error.add_note(code)  # a traceback cannot show the lines of a cell
            raise
        plt.close("all")  # as Jupyter does after each cell


@every_notebook
def test_is_committed_with_clean_outputs_and_pictures(path):
    code = cells(path, "code")
    outputs = [output for cell in code for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [x for x in outputs if x["output_type"] == "error" or x.get("name") == "stderr"]
    assert path.stat().st_size < 400_000


@every_notebook
def test_every_exercise_has_a_folded_solution(path):
    exercises = [text for text in sources(path, "markdown") if text.startswith("**Exercise")]
    assert len(exercises) >= 3
    assert all(SOLUTION.search(text) for text in exercises)


@every_notebook
def test_uses_only_public_names(path):
    assert not re.findall(
        r"pyro_rbm\.(?!plots|datasets|estimators)\w+|\._[a-z]\w*", "\n".join(programs(path))
    )


def test_the_readme_lists_the_course_and_each_notebook_leads_to_the_next():
    names = [path.name for path in NOTEBOOKS]
    assert len(names) == 8
    assert re.findall(r"\((\S+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8")) == names
    for path, following in zip(NOTEBOOKS, names[1:]):
        assert f"({following})" in sources(path, "markdown")[-1]
