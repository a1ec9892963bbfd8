"""Each way to install the last commit, and the installed copy at work outside the checkout."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]

FOLDER = "runtime_manager/comm/backends/shm"
KERNEL = f"{FOLDER}/_kernel.abi3.so"


@pytest.fixture
def source(tmp_path):
    subprocess.run(
        ["git", "clone", "-q", Path(__file__).parents[1], tmp_path / "source"], check=True
    )
    return tmp_path / "source"


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


@pytest.fixture
def python(tmp_path, site):
    def python(*arguments, **variables):
        env = os.environ | {"PYTHONPATH": str(site)} | variables
        command = [sys.executable, *arguments]
        run = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
        )
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    return python


@pytest.fixture
def install(python, site):
    pip = ["-m", "pip", "install", "--no-deps", "--no-cache-dir", "--upgrade", "--target", site]
    return lambda *what, **variables: python(*pip, *what, **variables)


@pytest.fixture
def check_it_runs(python, site):
    def check(with_kernel):
        where = "import importlib.util as u; print(u.find_spec('runtime_manager').origin)"
        assert Path(python("-c", where).strip()).is_relative_to(site)
        report = json.loads(python("-m", "runtime_manager", "doctor", "--nproc", "2", "--json"))
        (transport,) = re.findall(r"transport +(.*)", report["description"])
        demo = python("-m", "runtime_manager", "demo", "--nproc", "2", "--steps", "20")
        (loss,) = re.findall(r"val_loss=(.*)\n\Z", demo)
        print(f"{transport}: val_loss={loss}")
        assert report["ok"]
        assert any("native kernel" in line for line in report["advice"]) != with_kernel
        without = "torch.distributed (ranks 0-1: the native kernel is not built"
        assert transport.startswith("shared memory" if with_kernel else without)
        assert float(loss) < 4  # A model that has learnt nothing scores 5.5.

    return check


def test_a_wheel_built_from_the_sdist(source, python, install, check_it_runs):
    python("-m", "build", source)
    (wheel,) = source.glob("dist/*-cp310-abi3-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {KERNEL, f"{FOLDER}/_kernel.pyi", "runtime_manager/py.typed"} <= names
    assert all(name.startswith("runtime_manager/") and "simulator" not in name for name in names)
    install(wheel)
    check_it_runs(with_kernel=True)


def test_a_git_url(source, install, check_it_runs):
    install(f"git+{source.as_uri()}")
    check_it_runs(with_kernel=True)


def test_a_folder_with_a_compiler_and_then_without(source, site, install, check_it_runs):
    install(source)
    assert (site / KERNEL).exists()
    install(source, CC="/nonexistent")
    assert not (site / KERNEL).exists()
    install(source, PATH="/nonexistent")
    check_it_runs(with_kernel=False)


def test_an_editable_install_never_keeps_an_old_kernel(source, install):
    (source / KERNEL).write_text("newer than its sources")
    install("--editable", source)
    assert (source / KERNEL).read_bytes().startswith(b"\x7fELF")
    (source / FOLDER / "kernel.c").write_text("#error")
    install("--editable", source)
    assert not (source / KERNEL).exists()


def test_a_type_checker_understands_the_installed_package(source, python, install):
    install(source)
    python("-m", "mypy", "--strict", source / "tests" / "user_scripts")
