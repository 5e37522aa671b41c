#!/usr/bin/env python
"""Shows what a change does to the generated source, the chosen configurations and the packed bytes.

    scripts/replay.py BEFORE [AFTER] [-k TEXT]

AFTER is the working tree unless it names a commit too. Each side lowers the list in its own `replay_cases.py`, and the
results are compared with their identifiers numbered in order of use. A commit's are kept in build/replay.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_IDENTIFIER = re.compile(r"(?<![\w.:\"])[A-Za-z_]\w*")
_SIGNATURE = re.compile(r"(.*__global__ void (?:__launch_bounds__\([^)]*\) )?)\w+\((.*)\)( \{|;)")
_DECLARATION = re.compile(r" *(?:for \(|(?!return)(?=\w))(?:[\w:*<>]+(?:\(\d+\))? +)+(\w+)(?: = |;|\[)")
_SHOWN_LINES = 30
_FAILED = "The case failed.\n"


def without_names(source: str) -> str:
    """Each declaration gets a new number, and each parameter one where it is first used."""
    lines, numbers, parameters, counter = [], {}, {}, count()

    def numbered(found: re.Match[str]) -> str:
        if (name := found[0]) in parameters and name not in numbers:
            numbers[name] = f"({parameters[name]}p{next(counter)})"
        return numbers.get(name, name)

    for line in source.split("\n"):
        if head := _SIGNATURE.fullmatch(line):  # TileLang sorts the parameters by name.
            parameters = {name: kind for kind, name in re.findall(r" ?([^,]*?)(\w+)(?:,|$)", head[2])}
            line, numbers, counter = f"{head[1]}({', '.join(sorted(parameters.values()))}){head[3]}", {}, count()
        elif declared := _DECLARATION.match(line):
            numbers[declared[1]] = f"v{next(counter)}"
        lines.append(_IDENTIFIER.sub(numbered, line))
    return "\n".join(lines)


def record(text: str, out: Path) -> None:
    """In the checkout that is first on Python's path."""
    import replay_cases

    names = [name for name in replay_cases.CASES if text in name]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        out.write_text(json.dumps(dict(zip(names, pool.map(_run, names), strict=True))))


def _run(name: str) -> str:
    import replay_cases

    try:
        return replay_cases.run(name)
    except Exception:
        return f"{_FAILED}{traceback.format_exc(limit=-3)}"


def results(commit: str | None, text: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="tl-ext-replay-") as scratch:
        tree, out, kept = ROOT, Path(scratch, "results.json"), None
        if commit:
            commit = _git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}").decode().strip()
            tree, kept = Path(scratch), ROOT / "build" / "replay" / f"{commit}.json"
            if kept.exists():
                return {name: found for name, found in json.loads(kept.read_text()).items() if text in name}
            subprocess.run(["tar", "-x", "-C", tree], input=_git("archive", commit), check=True)
        path = os.pathsep.join(str(tree / folder) for folder in ("", "tests", "examples"))
        environment = os.environ | {"PYTHONPATH": path, "TL_EXT_TUNING": os.devnull + "/none", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, tree / "scripts" / "replay.py", "--record", out, f"-k={text}"]
        subprocess.run(command, env=environment, cwd=tree, check=True)
        if kept and not text:
            kept.parent.mkdir(parents=True, exist_ok=True)
            draft = kept.with_suffix(f".{os.getpid()}")
            draft.write_bytes(out.read_bytes())
            draft.replace(kept)
        return json.loads(out.read_text())


def differences(before: dict[str, str], after: dict[str, str]) -> dict[str, list[str]]:
    found = {}
    for name in before | after:
        old, new = (side.get(name, "missing") for side in (before, after))
        if failures := [side for side in (old, new) if side.startswith(_FAILED)]:
            found[name] = failures[-1].split("\n")
            continue
        if name.startswith("source"):
            old, new = without_names(old), without_names(new)
        if old != new:
            found[name] = list(difflib.unified_diff(old.split("\n"), new.split("\n"), n=1, lineterm=""))[2:]
    return found


def _git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"git {' '.join(arguments)}: {done.stderr.decode().strip()}")
    return done.stdout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", nargs="?", default="HEAD")
    parser.add_argument("after", nargs="?")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the cases whose names contain it")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        record(options.k, options.record)
        return 0
    before, after = results(options.before, options.k), results(options.after, options.k)
    if not before | after:
        sys.exit(f"no case's name contains {options.k!r}")
    changed = differences(before, after)
    for name, lines in changed.items():
        print(f"=== {name}", *lines[:_SHOWN_LINES], *["..."] * (len(lines) > _SHOWN_LINES), sep="\n")
    for kind in dict.fromkeys(name.split()[0] for name in before | after):
        total, different = (sum(name.startswith(kind) for name in names) for names in (before | after, changed))
        print(f"{kind}: {total - different} of {total} are the same")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
