"""Each way of installing gives a package that works away from the checkout. Its needs come from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import tilelang

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""}, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "form", ["wheel", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("sdist", "git"))]
)
def test_run_works_once_installed(form, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    )
    if form == "git":
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for words in "init", "add .", "commit -m all":
            run(*git, *words.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", f"--{form}", cwd=source)
        (package,) = (source / "dist").iterdir()
    venv.create(home)
    (packages,) = home.glob("lib/*/site-packages")
    folders = Path(tilelang.__file__).parents[1], sysconfig.get_path("purelib")  # They differ in `make test-oldest`.
    (packages / "needs.pth").write_text("\n".join(map(str, folders)))  # Their own .pth files stay unread.
    run(
        home / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        package,
        cwd=home,
    )
    shutil.rmtree(source)

    where = "import importlib.util as u; print(u.find_spec('tl_ext').origin, u.find_spec('intrinsics'))"
    assert run(home / "bin/python", "-c", where, cwd=home).split() == [str(packages / "tl_ext/__init__.py"), "None"]
    files = {path.relative_to(packages) for path in packages.glob("tl_ext/**/*.*") if path.suffix != ".pyc"}
    wanted = (path for folder in ("tl_ext", "tl_ext/intrinsics") for path in (ROOT / folder).rglob("*.*"))
    assert files == {path.relative_to(ROOT) for path in wanted if path.suffix != ".pyc"}
    out = run(home / "bin/tl-ext", *["run", "--target", "sm_80", "-m", "64", "-n", "64", "-k", "64"], cwd=home)
    assert "matches torch" in out
