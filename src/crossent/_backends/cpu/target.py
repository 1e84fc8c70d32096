"""Properties of the CPU that Numba compiles for."""

import platform
from functools import cache
from typing import Literal

from numba.core.registry import cpu_target

CACHE_LINE_BYTES = 64


@cache
def has_feature(name: Literal["avx512f", "fma", "f16c"]) -> bool:
    """Return whether the target has this x86 feature, or its ARM equivalent."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return name in ("fma", "f16c")
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{name}" in features.split(",")
