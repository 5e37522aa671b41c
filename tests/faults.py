"""Plants a fault in a kernel's generated source."""

import re
from dataclasses import replace

import tl_ext


def edited(program, pattern, replacement, count=1, target=None):
    kernel = tl_ext.compile(program, target)
    source, found = re.subn(pattern, replacement, kernel.get_kernel_source(), count=count)
    assert found, f"the source has no {pattern}"
    build = kernel._build  # noqa: SLF001
    build.lowered = replace(build.lowered, source=source)
    return kernel
