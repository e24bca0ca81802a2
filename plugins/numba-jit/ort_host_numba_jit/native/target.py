"""The processor that kernels are compiled for."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """An instruction set, in LLVM's spelling, and the vector shape that kernels should assume on it."""

    triple: str
    cpu: str
    features: str
    lanes: int
    """How many float32 values a vector holds."""
    registers: int
    """How many vector registers there are."""

    @staticmethod
    @cache
    def host() -> "Target":
        """The processor that this process runs on."""
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # some systems name only the processor, which implies its features
            features = ""
        host = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, lanes=4, registers=16)
        if host.has("avx512bw"):
            return host.with_vectors(lanes=16, registers=32)
        if host.has("avx"):
            return host.with_vectors(lanes=8, registers=16)
        return host.with_vectors(lanes=4, registers=32) if host.is_arm else host

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        """Whether instructions such as "avx2", "avx512vnni" or "dotprod" may be used."""
        return f"+{feature}" in self.features.split(",")

    def with_vectors(self, lanes: int, registers: int) -> "Target":
        """The same instruction set under another vector shape, which LLVM splits or pads to fit."""
        return replace(self, lanes=lanes, registers=registers)


_X86 = "x86_64-unknown-linux-gnu"
SSE = Target(_X86, "x86-64-v2", "+sse2,+ssse3,+sse4.1,+sse4.2", lanes=4, registers=16)
AVX2 = Target(_X86, "x86-64-v3", f"{SSE.features},+avx,+avx2,+fma,+f16c", lanes=8, registers=16)
AVX512 = Target(
    _X86, "x86-64-v4", f"{AVX2.features},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni", lanes=16, registers=32
)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod", lanes=4, registers=32)
