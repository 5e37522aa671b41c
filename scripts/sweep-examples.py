"""Runs the kernels in TileLang's examples through the emulator and `check`, and counts what became of them.

    python scripts/sweep-examples.py path/to/tilelang [pattern ...]

docs/examples.md says what it needs, and what the counts mean.
"""

import json
import os
import re
import signal
import sys
import time
from argparse import ArgumentParser
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from sweep import running
from sweep.loading import Case
from sweep.sites import all_sites
from sweep.stand_ins import interpret_triton

from tl_ext.files import replacing

_SECONDS = 600
"""For a case."""
_OUTCOMES = "wrong", "faulty", "agrees", "not compared", "refused", "not run"
"""A kernel has the first that any of its cases gives it."""


def main() -> int:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tilelang", type=Path, help="the folder that holds examples/")
    parser.add_argument("patterns", nargs="*", help="run the cases that match one again; else, those with no result")
    parser.add_argument("--out", type=Path, default=Path("build/examples"), help="where the results are kept")
    parser.add_argument("--failed", action="store_true", help="also run again those that failed")
    parser.add_argument("--cases", default="sweep.cases", help="the module of CASES, LEFT_OUT and FAULTY")
    options = parser.parse_args()
    examples, folder = (options.tilelang / "examples").resolve(), options.out.resolve()
    if not examples.is_dir():
        parser.error(f"there is no folder {examples}")
    torch.set_num_threads(1)
    interpret_triton()
    table, results = import_module(options.cases), {}
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in _named(table.CASES):
        path = folder / f"{name.replace('/', '-')}.json"
        result = json.loads(path.read_text()) if path.exists() else None
        is_due = result is None or (options.failed and _trouble(result))
        if any(re.search(each, name) for each in options.patterns) if options.patterns else is_due:
            start, result = time.monotonic(), _in_a_process(case, examples, path)
            print(f"{name} ({time.monotonic() - start:.0f} s)", *_trouble(result), sep="\n  ", file=sys.stderr)
        if result:
            results[name] = result
    outcomes = _outcomes(all_sites(examples), results, table)
    _report(outcomes, results)
    return any(outcome == "wrong" for outcome, _ in outcomes.values())


def _named(cases: Sequence[Case]) -> Iterator[tuple[str, Case]]:
    seen = Counter[str]()
    for case in cases:
        seen[case.file] += 1
        yield f"{case.file.removeprefix('../')}#{seen[case.file]}", case


def _in_a_process(case: Case, examples: Path, path: Path) -> dict[str, Any]:
    """A fork, which need not import anything again."""
    path.unlink(missing_ok=True)
    if not (child := os.fork()):
        try:
            log = path.with_suffix(".log").open("w")
            os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2), os.chdir(path.parent), signal.alarm(_SECONDS)
            sys.dont_write_bytecode = True
            result = running.run(case, examples, path.parent)
            with replacing(path) as draft:
                draft.write_text(json.dumps(result, indent=1))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            sys.stdout.flush()
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not path.exists():
        with replacing(path) as draft:
            draft.write_text(json.dumps({"programs": [], "comparisons": [], "failure": f"it ended with {status}"}))
    return json.loads(path.read_text())


def _trouble(result: Mapping[str, Any]) -> list[str]:
    lines = [result["failure"].strip().split("\n")[0]] if result["failure"] else []
    lines += [f"differs: {each}" for each in result["comparisons"] if not each["agrees"]]
    lines += ["nothing was compared"] * (not lines and not result["comparisons"])
    return lines


def _outcomes(sites: list[str], results: Mapping[str, Any], table: Any) -> dict[str, tuple[str, str]]:
    """For each kernel, with its cause."""
    found = {site: [("not run", "")] for site in sites}
    for result in results.values():
        for program in result["programs"]:
            for site in program["sites"]:
                if not (cause := program["cause"]):
                    found[site].append(("not compared", ""))
                elif site in table.FAULTY and "findings" in program:  # The emulator stopped at its fault.
                    found[site].append(("faulty", table.FAULTY[site]))
                else:
                    found[site].append(("refused", cause.split("\n")[0]))
        # An assertion that no comparison explains may be about any of them.
        is_asserted = str(result["failure"]).startswith("Assertion") and all(c["agrees"] for c in result["comparisons"])
        for comparison in result["comparisons"]:
            for site in comparison["sites"]:
                if comparison["agrees"] and not is_asserted:
                    found[site].append(("agrees", ""))
                elif site in table.FAULTY:
                    found[site].append(("faulty", table.FAULTY[site]))
                elif table.FAULTY.keys().isdisjoint(comparison["sites"]):
                    found[site].append(("wrong", ""))
    outcomes = {site: min(each, key=lambda pair: _OUTCOMES.index(pair[0])) for site, each in found.items()}
    return outcomes | {
        site: ("left out", cause) for site in sites for start, cause in table.LEFT_OUT.items() if site.startswith(start)
    }


def _report(outcomes: Mapping[str, tuple[str, str]], results: Mapping[str, Any]) -> None:
    groups, findings = defaultdict(list), defaultdict(set)
    for site, pair in outcomes.items():
        groups[pair].append(site)
    for (outcome, cause), sites in sorted(groups.items()):
        if outcome != "agrees":
            print(outcome + f" ({cause})" * bool(cause) + ":", *sites, sep="\n  ")
    for program in (each for result in results.values() for each in result["programs"]):
        for finding in program.get("findings", ()):
            findings[" ".join(program["sites"])].add(": ".join(finding.split(": ")[:2]))
    print("check found:", *(f"{sites}: {'; '.join(sorted(each))}" for sites, each in findings.items()), sep="\n  ")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    counted = len(outcomes) - counts["left out"]
    print(f"{len(outcomes)} kernels, {counts['left out']} left out. Of the other {counted}:")
    for outcome in _OUTCOMES:
        print(f"  {outcome}: {counts[outcome]} ({counts[outcome] / max(counted, 1):.1%})")


if __name__ == "__main__":
    sys.exit(main())
