"""Each way to ship walbeam gives a compiled package that runs the demo away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from walbeam.demo.servers import find_programs

CHECKOUT = Path(__file__).parents[1]
# Dependencies and build tools are those of the running environment, so nothing is downloaded.
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch):
    monkeypatch.setenv("CFLAGS", "-O0")


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree's package and top-level files, without what an earlier build left."""
    copy = tmp_path / "repository"
    shutil.copytree(CHECKOUT / "walbeam", copy / "walbeam")
    for file in CHECKOUT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "--message=Snapshot", cwd=copy)
    run("git", "clean", "-fdx", cwd=copy)
    return copy


@pytest.fixture
def install_and_demo(tmp_path, walbeam):
    def check(requirement):
        home = tmp_path / "environment"
        venv.create(home)
        # A directory named in a .pth file lends its packages, but not the editable walbeam that its own .pth adds.
        packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        python = home / "bin" / "python"
        run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)

        where = run(python, "-c", "import walbeam.protocol.scanner as module; print(module.__file__)", cwd=tmp_path)
        assert Path(where.strip()).is_relative_to(packages)
        assert where.strip().endswith(".so")
        env = {"WALBEAM_PG_BIN": find_programs().directory}
        assert "both sides equal" in walbeam("demo", program=[home / "bin" / "walbeam"], env=env, timeout=200).stdout

    return check


def test_a_wheel_from_the_source_distribution_runs_the_demo(repository, tmp_path, install_and_demo):
    run(sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('..')", cwd=repository)
    (archive,) = tmp_path.glob("walbeam-*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, archive, cwd=tmp_path)
    (wheel,) = tmp_path.glob("walbeam-*.whl")
    with zipfile.ZipFile(wheel) as contents:
        names = contents.namelist()
    assert "walbeam/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)
    assert {name.split("/")[0].split("-")[0] for name in names} == {"walbeam"}
    install_and_demo(wheel)


def test_an_install_from_a_git_url_runs_the_demo(repository, install_and_demo):
    install_and_demo(f"git+{repository.as_uri()}")
