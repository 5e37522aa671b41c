"""The interface of the package's own kernels."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ._tilelang.ir import PrimFunc
from ._tilelang.tracing import prim_func

_BY_HAND = "warp_specialized", "thread_storage_sync", "shared_memory_reuse", "safe_memory_legalize"


class Kernel(ABC):
    """A frozen dataclass, whose repr tells it from every other."""

    outputs: ClassVar[tuple[str, ...]]
    """The arguments that it writes."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What a profiler shows, after `tl_ext_`."""

    @property
    @abstractmethod
    def signature(self) -> dict[str, Any]:
        """Its arguments' types, such as "int32", a pointer's "*float16", or a `T.Tensor`."""

    @abstractmethod
    def body(self, **arguments: Any) -> None: ...

    @property
    def pass_configs(self) -> dict[str, Any]:
        """Kernels place every barrier and mask themselves, so TileLang must add none, and overlay no shared buffers."""
        return {f"tl.disable_{name}": True for name in _BY_HAND}

    @property
    def plug_ins(self) -> tuple[object, ...]:
        """The objects in it that may come from outside the package."""
        return ()

    def trace(self) -> PrimFunc:
        return prim_func(f"tl_ext_{self.name}", self.signature, self.body, self.pass_configs)
