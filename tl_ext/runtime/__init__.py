"""One route from a program to something to call: lower, build, cache and launch, on a GPU or in the emulator."""

from .context import DeviceContext, Launcher, build_all, context_of, emulation, in_parallel, launcher
from .kernel import Kernel
