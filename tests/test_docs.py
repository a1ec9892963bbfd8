"""The examples in the README and the docs run, and their links lead somewhere."""

import contextlib
import io
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import runtime_manager
from docs import make_reference
from runtime_manager import DistributedRuntime, DistributedRuntimeError

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MISTAKES = ROOT / "docs" / "mistakes.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


_MARKS = {"transformers": pytest.mark.workloads, "s3://": pytest.mark.slow}
EXAMPLES = [
    pytest.param(
        code,
        id=f"{page.stem}-{index}",
        marks=[mark for word, mark in _MARKS.items() if word in code],
    )
    for page in PAGES
    if page != MISTAKES
    for index, code in enumerate(blocks(page, "python"))
]


def run_script(path):
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(ranks, tmp_path, monkeypatch, request, code):
    monkeypatch.chdir(tmp_path)
    if "s3://" in code:
        code = code.replace("s3://my-bucket", request.getfixturevalue("s3"))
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
        (folder := tmp_path / str(nproc)).mkdir()
        monkeypatch.chdir(folder)
        outcomes = ranks.run(run_script, script, nproc=nproc, env=env, quick_exit=True)
        assert [outcome.exit_code for outcome in outcomes] == [0] * nproc


class CrashError(Exception):
    pass


def train(code, last_step=None):
    """Run an example, and return the weights after each optimizer step.

    After `last_step`, an example that handles signals is asked to stop, and any other crashes.
    """
    history = []

    def record(optimizer, *_):
        weights = [weight.detach().flatten() for weight in optimizer.param_groups[0]["params"]]
        history.append(torch.cat(weights).tolist())
        if len(history) == last_step:
            if "should_stop" not in code:
                raise CrashError
            DistributedRuntime().request_stop()

    torch.manual_seed(0)
    register_optimizer_step_post_hook(record)
    with contextlib.suppress(CrashError, SystemExit):
        exec(code, {})
    return history


# By heading: the steps of a whole run on two ranks, how many of them are saved when the run ends
# after `last_step`, and the number of ranks on which it then resumes.
RESUMES = {
    "A whole training script": {"steps": 3 * 7, "last_step": 9, "saved": 7, "nproc": 3},
    "Save and resume": {"steps": 3 * 6, "last_step": 9, "saved": 6, "nproc": 3},
    "Train on a stream": {"steps": 5, "last_step": 3, "saved": 2, "nproc": 3},
    "Survive preemption": {"steps": 3 * 7, "last_step": 9, "saved": 9, "nproc": 3},
}
RESUMING_EXAMPLES = [
    pytest.param(code, RESUMES[heading], id=heading)
    for page in PAGES
    for heading, text in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", page.read_text(), re.M | re.S)
    for code in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)
    if "missing_ok" in code
]


@pytest.mark.parametrize(("code", "case"), RESUMING_EXAMPLES)
def test_an_example_takes_every_step_fresh_and_resumed(ranks, tmp_path, monkeypatch, code, case):
    def run(folder, nproc, last_step=None):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        return ranks.run(train, code, last_step, nproc=nproc, quick_exit=True)[0].value

    whole = run("whole", 2)
    assert len(whole) == case["steps"]

    assert len(run("stopped", 2, case["last_step"])) == case["last_step"]
    torch.testing.assert_close(
        torch.tensor(run("stopped", case["nproc"])), torch.tensor(whole[case["saved"] :])
    )
    assert run("stopped", case["nproc"]) == [], "the last steps were never saved"


def output_of(code):
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, {})
    except DistributedRuntimeError as error:
        return f"{type(error).__name__}: {error}"
    return output.getvalue()


@pytest.mark.parametrize("number", range(6))
def test_a_mistake_gets_the_message_that_is_shown(ranks, number):
    def words(text):
        """Less what changes between runs."""
        text = re.sub(
            rf"fingerprint \w+|[\d.]+ s\b|\d+%|\b{socket.gethostname()}\b|node1", "", text
        )
        return text.split()

    setup, *mistakes = blocks(MISTAKES, "python")
    main, *_ = ranks.run(output_of, setup + mistakes[number], nproc=3, quick_exit=True)
    assert words(main.value) == words(blocks(MISTAKES, "text")[number])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_says_what_the_docstrings_do():
    assert make_reference.PAGE.read_text() == make_reference.page(), "run `nox -s reference`"


def test_the_reference_names_everything_public():
    headings = re.findall(r"^#+ `(\w+)`", make_reference.page(), re.M)
    public = [name for name in dir(DistributedRuntime) if not name.startswith("_")]
    assert sorted(headings) == sorted(public + runtime_manager.__all__)
