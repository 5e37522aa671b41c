"""One route from a program to something to call: lower, build, cache and launch, on a GPU or in the emulator."""

from .context import DeviceContext, context_of, emulation
from .kernel import Kernel
from .launch import Launcher, build_all, launcher
