"""`check`: runs any kernel in the emulator."""

from functools import partial

from ..emulator import build
from ..emulator.checks import without_guards
from ..emulator.job import span
from ..runtime._tilelang.ir import intrinsic, nodes, parameters, written_by
from ..runtime._tilelang.jit import tensors_in, with_inputs
from ..runtime._tilelang.lowering import lower
from ..runtime.emulated import Call, Emulation
from ..runtime.frontend import KernelLike, resolve
from ..runtime.program import stamp_of
from ..runtime.toolchain import host_compiler
from .findings import Report
from .guards import with_reports
from .inputs import Inputs, completed, require_few_elements
from .steering import excused
from .wording import Wording


def check(program: KernelLike, target: str | None = None, *, inputs: Inputs = None) -> Report:
    """Looks for races, stray accesses, unset memory, outputs not written exactly once, bank conflicts and deadlocks.

    In a cluster, it also looks for use of a block outside that block's lifetime.

    `inputs` is a list of the kernel's arguments or a dict of some, on the CPU. The others are made. None is changed.
    """
    return Checker(with_inputs(program, inputs), target)(inputs)


def assert_no_faults(
    program: KernelLike, target: str | None = None, *, inputs: Inputs = None, strict: bool = False
) -> None:
    """For pytest: fails with `check`'s report if that has a fault or, if `strict`, a warning."""
    __tracebackhide__ = True
    report = check(program, target, inputs=inputs)
    if report.findings if strict else report.faults:
        raise AssertionError(str(report))


class Checker:
    """One build, for any inputs."""

    def __init__(self, program: KernelLike, target: str | None) -> None:
        self._notes, self._held = list[str](), tensors_in(program)
        self._program, self._target = resolve(program, target, note=self._notes.append)
        self._parameters, self._results = parameters(self._program)
        self._emulation: Emulation | None = None
        self._lines: list[str] = []

    def __call__(self, inputs: Inputs = None) -> Report:
        values, given, assumed, counted = completed(self._program, self._parameters, inputs, self._held)
        tensors, results, numbers = Call.of(self._parameters, self._results, values, stamp_of(self._program))
        require_few_elements(sum(len(span(tensor)) // tensor.itemsize for tensor in tensors.values()))
        trace = self._built().check(tensors, numbers, new=results)
        wording, banks = Wording(self._lines, tensors), self._target.banks
        meant = {each.data.name for each in written_by(self._program.body)} | set(results) if trace.is_whole else set()
        costs = {
            each: banks.wavefronts(dict(each.addresses), each.size, each.writes, each.is_matrix)
            for each in trace.patterns
        }
        findings = [
            *map(wording.event, trace.events),
            *wording.unwritten(trace.writers, untouched=meant - trace.read - set(trace.writers)),
            *wording.conflicts(costs, self._target.warp_size),
        ]
        wavefronts = sum(each.count * needed for each, (needed, _) in costs.items())
        findings, excuses = excused(findings, self._program, tensors, given, counted)
        notes = self._notes + excuses
        notes += [f"Assumed {', '.join(f'{name} = {value}' for name, value in assumed.items())}."] * bool(assumed)
        notes += ["The kernel stopped at a fault, and what follows it is unchecked."] * (not trace.is_whole)
        findings.sort(key=lambda finding: not finding.is_fault)
        return Report(findings, self._target.name, wavefronts, notes, "\n".join(self._lines))

    def _built(self) -> Emulation:
        if self._emulation is None:
            # A tile's atomics have no mask of their own, and cannot be told from the kernel's.
            of_atomics = not {"atomicadd", "atomicmax", "atomicmin"} & set(map(intrinsic, nodes(self._program.body)))
            build.runtime(host_compiler())  # It is built meanwhile.
            lowered = lower(self._program, self._target, partial(with_reports, of_atomics=of_atomics))
            self._emulation = Emulation(lowered, self._target, checks=True)
            self._lines = without_guards(lowered.source).split("\n")
        return self._emulation
