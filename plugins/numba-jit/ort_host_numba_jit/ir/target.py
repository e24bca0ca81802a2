"""The processor that kernels are compiled for."""

from collections.abc import Collection
from dataclasses import replace

from ort_host.sdk import Record


class Target(Record):
    """An instruction set, in LLVM's spelling, and the vector shape that kernels should assume on it."""

    triple: str
    cpu: str
    features: str
    lanes: int
    """How many float32 values a vector holds."""
    registers: int
    """How many vector registers there are."""
    system: str = "linux"
    """As `sys.platform` names it."""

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


def x86_target(cpu: str, features: str, system: str = "linux") -> Target:
    """On every system the objects are ELF, which the linker reads."""
    triple = "x86_64-pc-windows-msvc-elf" if system == "win32" else "x86_64-unknown-none-elf"
    narrow = Target(triple, cpu, features, lanes=4, registers=16, system=system)
    if narrow.has("avx512bw"):
        return narrow.with_vectors(lanes=16, registers=32)
    return narrow.with_vectors(lanes=8, registers=16) if narrow.has("avx") else narrow


def arm_target(cpu: str, extensions: Collection[str], system: str = "linux") -> Target:
    """The code suits every system: Windows and macOS keep x18 to themselves, and few systems enable SVE."""
    switches = [f"{'+' if name in extensions else '-'}{name}" for name in ("lse", "dotprod", "i8mm")]
    features = ",".join(["+neon", "+reserve-x18", "-sve", "-sme", *switches])
    return Target("aarch64-unknown-none-elf", cpu, features, lanes=4, registers=32, system=system)


SSE = x86_target("x86-64-v2", "+sse2,+ssse3,+sse4.1,+sse4.2")
AVX2 = x86_target("x86-64-v3", f"{SSE.features},+avx,+avx2,+fma,+f16c")
AVX512 = x86_target("x86-64-v4", f"{AVX2.features},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni")
NEON = arm_target("generic", ["dotprod"])
