"""Stand-ins for the vendors' headers and TileLang's, for building generated source where those cannot be used."""

import re
from pathlib import Path

HEADERS = Path(__file__).parent

_REPLACED = re.compile(
    r'^#include [<"](tl_templates/|hip/|cuda|curand_kernel|cooperative_groups|math_constants|mma\.h).*$', re.MULTILINE
)


def without_includes(source: str) -> str:
    """Drops those that the stand-ins replace, and keeps the lines' numbers."""
    return _REPLACED.sub("", source)
