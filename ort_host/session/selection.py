"""From the user's `providers` argument to provider instances."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ort_host._process.imports import late_import
from ort_host._process.records import Record
from ort_host.engine.providers.discovery import (
    InstalledProvider,
    answering_to,
    available_providers,
    installed_providers,
)
from ort_host.errors import Fail, InvalidArgument
from ort_host.sdk import CPU_PROVIDER, ExecutionProvider
from ort_host.session.logs import LOGGER

ProviderOptions: TypeAlias = Mapping[str, Any]
ProviderChoice: TypeAlias = str | tuple[str, ProviderOptions] | ExecutionProvider
Request: TypeAlias = tuple[str | ExecutionProvider, ProviderOptions]

NUMPY_PROVIDER = "NumPyExecutionProvider"
"""Asks for the cpu provider itself, where `CPU_PROVIDER` would stand for the fastest on this processor."""

CUDA_PROVIDER = "CUDAExecutionProvider"

# Libraries list these whatever the machine, so that their absence is nothing that the user can mend.
_ONNXRUNTIMES_OWN = {
    f"{name}ExecutionProvider"
    for names in (
        "ACL ArmNN Azure CANN CUDA CoreML Dml Dnnl Js MIGraphX Nnapi NvTensorRTRTX OpenVINO QNN ROCM Rknpu",
        "Tensorrt VSINPU VitisAI WebGpu WebNN Xnnpack",
    )
    for name in names.split()
}


class Chosen(Record):
    """`name` and `given` are as the user asked. A provider for which `CPU_PROVIDER` stands has no name."""

    provider: ExecutionProvider
    options: ProviderOptions
    name: str | None
    given: ProviderOptions


def get_available_providers() -> list[str]:
    """The installed providers that work on this machine, in the order in which to prefer them.

    The other names that one answers to come before its own.
    """
    installed = installed_providers()
    return [*dict.fromkeys(name for each in available_providers() for name in (*installed[each].other_names, each))]


def faster_providers() -> list[str]:
    """Those for which `CPU_PROVIDER` stands, besides the cpu provider."""
    return [name for name in available_providers(defaults_only=True, processor_only=True) if name != CPU_PROVIDER]


def read_requests(
    providers: str | Sequence[ProviderChoice] | None, provider_options: Sequence[ProviderOptions] | None
) -> list[Request]:
    """Each provider that was asked for, with its options. `ORT_HOST_PROVIDERS` overrides the list."""
    choices = [providers] if isinstance(providers, str | ExecutionProvider) else list(providers or ())
    options = [provider_options] if isinstance(provider_options, Mapping) else provider_options or ()
    if any(options) and len(options) != len(choices):
        raise InvalidArgument("'provider_options' must be a list with a dict for each of 'providers'")
    requests = list(map(_request, choices, options if any(options) else [None] * len(choices)))
    if names := forced_providers():
        given = {name: [request for request in requests if type_of(request) == name] for name in names}
        return [request for name, found in given.items() for request in found or [(name, {})]]
    return requests


def forced_providers() -> list[str]:
    return [name.strip() for name in os.environ.get("ORT_HOST_PROVIDERS", "").split(",") if name.strip()]


def create_providers(requests: Sequence[Request]) -> list[Chosen]:
    """The providers that a list stands for, and then the cpu provider."""
    wanted = _available(requests)
    implied: list[str] = []
    if not forced_providers():
        if not wanted:
            wanted = [(name, {}) for name in available_providers(defaults_only=True)]
        elif all(choice == CPU_PROVIDER for choice, _ in wanted):
            implied = faster_providers()
    if CPU_PROVIDER in installed_providers() and not names_cpu_provider(wanted):
        wanted.append((CPU_PROVIDER, {}))
    created = [replace(create_provider(name, {}), name=None) for name in implied]
    for choice, options in wanted:
        new = create_provider(choice, options)
        # Options may give an instance another type, so that a session can use several devices of one kind.
        first = next((each for each in created if each.provider.type == new.provider.type), None)
        if first is None or not isinstance(choice, str):
            created.append(new)
        elif first.name == new.name:
            _warn(f"Duplicate provider '{new.name}': only its first entry counts")
    if not created:
        raise Fail(
            "no execution provider is installed. Install ort-host-cpu, which runs every model, "
            "and ort-host-numba-jit, which runs them fast."
        )
    return created


def create_provider(choice: str | ExecutionProvider, given: ProviderOptions) -> Chosen:
    """Of an available name."""
    if not isinstance(choice, str):
        return Chosen(choice, given, getattr(choice, "type", ""), given)
    installed = find_provider(choice)
    assert installed
    if choice in (installed.type, NUMPY_PROVIDER):
        provider = installed.create(given)
        return Chosen(provider, given, provider.type if choice == installed.type else choice, given)
    provider = installed.create(options := installed.own_options(choice, given))
    return Chosen(provider, options, choice, {"device_id": provider.device.id, **given})


def names_cpu_provider(requests: Sequence[Request]) -> bool:
    return any(type_of(request) in (CPU_PROVIDER, NUMPY_PROVIDER) for request in requests)


def type_of(request: Request) -> str:
    return request[0] if isinstance(request[0], str) else getattr(request[0], "type", "")


def find_provider(name: str) -> InstalledProvider | None:
    """The provider that a name in a list means. A broken one counts, so that creating it says what is wrong."""
    installed = installed_providers().get(CPU_PROVIDER if name == NUMPY_PROVIDER else name)
    return installed if installed and (installed.fault or not installed.unavailable_reason) else answering_to(name)


def _request(choice: object, options: ProviderOptions | None) -> Request:
    match choice:
        case str() | ExecutionProvider():
            return choice, dict(options or {})
        case (str() as name, Mapping() | None as own_options):
            return name, {**(options or {}), **(own_options or {})}
        case type() if issubclass(choice, ExecutionProvider):
            raise InvalidArgument(f"{choice.__name__} is a class. Pass an instance, as in {choice.__name__}().")
    raise InvalidArgument(f"a provider is a name, a (name, options) pair or an ExecutionProvider, not {choice!r}")


def _available(requests: Sequence[Request]) -> list[Request]:
    missing = [choice for choice, _ in requests if isinstance(choice, str) and not find_provider(choice)]
    available = [request for request in requests if request[0] not in missing]
    for name in missing:
        installed = installed_providers().get(name)
        reason = installed.unavailable_reason if installed else "it is not installed"
        if name == CUDA_PROVIDER and not installed and late_import("shutil").which("nvidia-smi"):
            reason = "this machine has NVIDIA's driver, but needs ort-host-torch with a CUDA build of PyTorch"
        elif available and not installed and name in _ONNXRUNTIMES_OWN:
            LOGGER.info("the provider '%s' is left out: %s", name, reason)
            continue
        _warn(f"the provider '{name}' is left out: {reason}. Available: {', '.join(available_providers()) or 'none'}")
    return available


def _warn(message: str) -> None:
    """At the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("ort_host.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
