"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]


def run_script(path):
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(ranks, tmp_path, monkeypatch, code):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "test_example.py"
    script.write_text(code)
    if "import pytest" in code:
        done = subprocess.run([sys.executable, "-m", "pytest", script], timeout=120, check=False)
        assert done.returncode == 0
        return
    alone = dict.fromkeys(
        ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "_RUNTIME_MANAGER_LAUNCH")
    )
    for nproc, env in [(1, alone)] if "launch(" in code else [(2, None), (1, alone)]:
        outcomes = ranks.run(run_script, script, nproc=nproc, env=env, quick_exit=True)
        assert [outcome.exit_code for outcome in outcomes] == [0] * nproc


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    from runtime_manager import DistributedRuntime, RuntimeConfig

    words = set(re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text()))
    public = {name for name in dir(DistributedRuntime) if not name.startswith("_")}
    assert (public | set(RuntimeConfig.model_fields)) - words == set()
