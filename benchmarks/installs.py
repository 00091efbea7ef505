"""Install the last commit as a user does, outside the checkout, and run `installs_job.py` on each install.

Every Python gets the base install and each extra, from a wheel and from a git URL, at the newest versions
allowed. On the first, `lowest` takes the lowest versions allowed, and `incremental` adds each extra to a base
install with the command in its error message. uv finds each Python, or else downloads it.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
JOB = Path(__file__).with_name("installs_job.py")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [name for name in PROJECT["optional-dependencies"] if name not in ("all", "dev")]
CELLS = ["base", *EXTRAS, "all", "lowest", "incremental"]


def run_command(*command, cwd=None):
    process = subprocess.run(command, cwd=cwd, text=True, capture_output=True)
    if process.returncode:
        raise ChildProcessError(f"{' '.join(map(str, command))}\n{process.stdout}{process.stderr}")
    return process.stdout


def build_sources(work_directory):
    """Return the URL of each source. The wheel is built from the sdist, so it tests both."""
    clone = Path(tempfile.mkdtemp(dir=work_directory))
    run_command("git", "clone", ROOT, clone)
    run_command("uv", "build", cwd=clone)
    [wheel] = clone.glob("dist/*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    if mismatched := packed ^ set(run_command("git", "ls-files", cwd=clone / "src").splitlines()):
        sys.exit(f"Missing from the wheel, or unexpected in it: {', '.join(sorted(mismatched))}")
    return {"wheel": wheel.as_uri(), "git": f"git+{clone.as_uri()}", "checkout": clone.as_uri()}


def check_installation(venv, url, cell):
    """Install exactly this cell's packages in `venv`, and run its job in an empty directory."""
    install = ["uv", "pip", "install", "--python", venv, "--exact", "--upgrade"]
    if cell == "lowest":
        bounds = ["--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml", "--extra", "all"]
        run_command(*install, *bounds, f"hybrid-rl @ {url}")
        tasks = ["formats", *EXTRAS]
    elif cell in ("base", "incremental"):
        run_command(*install, f"hybrid-rl @ {url}")
        tasks = (
            ["formats", "get_install_commands"]
            if cell == "base"
            else ["install_extras", *(name for name in EXTRAS if name != "minari")]
        )
    else:
        run_command(*install, f"hybrid-rl[{cell}] @ {url}")
        tasks = EXTRAS if cell == "all" else [cell]
    with tempfile.TemporaryDirectory() as directory:
        return run_command(venv / "bin" / "python", "-P", JOB, *tasks, cwd=directory).splitlines()[-1]


def list_installations(pythons, cells):
    for python in pythons:
        for source in ("wheel", "git"):
            yield from ((python, source, cell) for cell in cells if cell not in ("lowest", "incremental"))
    if "incremental" in cells:
        yield from ((pythons[0], source, "incremental") for source in ("wheel", "git", "checkout"))
    if "lowest" in cells:
        yield pythons[0], "wheel", "lowest"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pythons", nargs="+", default=(ROOT / ".python-version").read_text().split())
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=CELLS)
    parser.add_argument("--work", type=Path, help="keep the environments here, so that a repeat is faster")
    arguments = parser.parse_args()
    failures = 0
    with contextlib.nullcontext(arguments.work) if arguments.work else tempfile.TemporaryDirectory() as name:
        work_directory = Path(name).resolve()
        work_directory.mkdir(exist_ok=True)
        os.environ.pop("PYTHONPATH", None)
        os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]  # For uv.
        # With one environment for each Python, bytecode and JAX's programs are compiled once for all cells.
        os.environ |= {
            "PYTHONPYCACHEPREFIX": str(work_directory / "bytecode"),
            "XDG_CACHE_HOME": str(work_directory / "cache"),
        }
        urls = build_sources(work_directory)
        print("| Python | Source | Install | Result |\n|---|---|---|---|")
        for python, source, cell in list_installations(arguments.pythons, arguments.cells):
            try:
                run_command(
                    "uv",
                    "venv",
                    "--allow-existing",
                    "--no-project",
                    "--python",
                    python,
                    work_directory / python,
                )
                result = check_installation(work_directory / python, urls[source], cell)
            except ChildProcessError as error:
                print(error, file=sys.stderr)
                result, failures = "FAILED", failures + 1
            print(f"| {python} | {source} | {cell} | {result} |", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
