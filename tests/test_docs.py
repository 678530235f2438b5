import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pyro_rbm

ROOT = Path(__file__).parents[1]
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if CODE.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE.findall(page.read_text("utf-8"))), str(page), "exec"), {"__name__": "page"})
    plt.close("all")


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: pyro_rbm\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted([*pyro_rbm.__all__, "estimators"])
