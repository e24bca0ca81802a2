"""Everything but the model that a saved session depends on: the options, the code and the processor."""

import os
import platform
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module

from ort_host._process.digests import digest
from ort_host._process.interruptions import ignoring
from ort_host._process.packages import package_digest
from ort_host._process.system import processor_name
from ort_host.engine.providers.discovery import installed_providers, installed_tools
from ort_host.engine.providers.distributions import required_versions
from ort_host.sdk import ExecutionProvider
from ort_host.session.config import COMPILE_PREFIX, DATA_FOLDER, TRUST
from ort_host.session.options import SessionOptions
from ort_host.session.selection import ProviderOptions, Request

_PROCESSOR_FACTS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "isa")


def objection(options: SessionOptions, requests: Sequence[Request]) -> str | None:
    """What a session depends on that no key can stand for, if anything."""
    if options._tools or installed_tools():
        return "tool plugins"
    if options._registries:
        return "custom operators"
    if options._initializers or options._external_initializers:
        return "initializers from its options"
    if not all(isinstance(choice, str) for choice, _ in requests):
        return "provider instances"
    if not all(_is_plain(given) for _, given in requests):
        return "provider options that are neither text nor numbers"
    return None


def setting_key(options: SessionOptions, providers: Sequence[tuple[ExecutionProvider, ProviderOptions]]) -> str:
    """The same on two machines with the same kind of processor and the same releases."""
    config = {key: value for key, value in options._config.items() if not key.startswith(COMPILE_PREFIX)}
    facts = (
        [int(options.graph_optimization_level), max(int(options.intra_op_num_threads), 0)],
        sorted((key, value) for key, value in config.items() if key not in (TRUST, DATA_FOLDER)),
        [sorted(options._named_sizes.items()), sorted(options._denoted_sizes.items())],
        [
            (provider.type, provider.device, sorted(given.items()), _provider_code(type(provider)))
            for provider, given in providers
        ],
        [package_digest("ort_host"), required_versions("ort-host"), sys.implementation.cache_tag, sys.platform],
        processor(),
    )
    return digest(ascii(facts).encode())


@cache
def processor() -> str:
    """What the system says of it, and the features that NumPy finds: under an emulator only those are true."""
    features = import_module("numpy._core._multiarray_umath").__cpu_features__
    facts = [platform.machine(), *sorted(name for name, is_present in features.items() if is_present)]
    with ignoring(OSError), open("/proc/cpuinfo", "rb") as file:
        for line in map(os.fsdecode, file):
            if not line.strip():
                break
            if line.partition(":")[0].strip() in _PROCESSOR_FACTS:
                facts.append(line)
        return " ".join(facts)
    return " ".join([*facts, processor_name()])


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


def _provider_code(provider_class: type[ExecutionProvider]) -> object:
    packages = {base.__module__.partition(".")[0] for base in provider_class.__mro__[:-1]}
    installed = installed_providers().get(provider_class.type)
    return [*map(package_digest, sorted(packages))], installed and required_versions(installed.entry_point.distribution)
