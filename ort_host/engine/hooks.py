"""pluggy, without the defaults that would let a plugin's mistake pass in silence."""

import difflib
import inspect
from collections.abc import Sequence

import pluggy

from ort_host.sdk import (
    CPU,
    Allocator,
    ComputeCapability,
    Device,
    ExecutionProvider,
    GraphViewer,
    KernelRegistry,
    _hookspecs,
    hookimpl,
    kernel_capabilities,
)

HOOKS = {
    name: tuple(inspect.signature(spec).parameters)
    for name, spec in vars(_hookspecs).items()
    if inspect.isfunction(spec) and hasattr(spec, "ort_host_spec")
}


class HookManager(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__("ort_host")
        self.add_hookspecs(_hookspecs)

    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """A method with a hook's name is that hook, with or without `@hookimpl`."""
        marked = super().parse_hookimpl_opts(plugin, name)
        if marked is None and name in HOOKS and inspect.isroutine(getattr(plugin, name)):
            return pluggy.HookimplOpts(
                wrapper=False, hookwrapper=False, optionalhook=False, tryfirst=False, trylast=False, specname=None
            )
        return marked


class Defaults:
    """Answers for a provider that does not implement a hook."""

    @hookimpl
    def get_capability(
        self, provider: ExecutionProvider, graph: GraphViewer, kernel_registries: Sequence[KernelRegistry]
    ) -> list[ComputeCapability]:
        return kernel_capabilities(provider, graph, kernel_registries)

    @hookimpl
    def compile(self, provider: ExecutionProvider) -> None:
        raise NotImplementedError(f"{provider.type} claims nodes with a metadef, but does not implement compile")

    @hookimpl
    def register_allocator(self, provider: ExecutionProvider, shared: Sequence[Allocator]) -> None:
        for allocator in shared:
            provider.replace_allocator(allocator)

    @hookimpl
    def can_copy(self, provider: ExecutionProvider, source: Device, target: Device) -> bool:
        return hasattr(provider, "copy_tensor") and {source, target} - {CPU} == {provider.device}


def check_hooks(plugin: object) -> str | None:
    """What is wrong with the hooks of a plugin's class, instance or module, if anything."""
    for name in dir(plugin):
        function = inspect.getattr_static(plugin, name, None)
        if not inspect.isfunction(function) or name.startswith("_"):
            continue
        marks = getattr(function, "ort_host_impl", None)
        hook = (marks and marks.get("specname")) or name
        if hook in HOOKS:
            if fault := _check_signature(hook, inspect.signature(function)):
                return fault
            continue
        absent = [known for known in HOOKS if marks or not _implements(plugin, known)]
        meant = difflib.get_close_matches(hook.lower().replace("get_", ""), _spellings(absent), 1, 0.86)
        if meant and not hasattr(ExecutionProvider, name) and (marks or not inspect.ismodule(plugin)):
            return f"it has '{hook}', which is not a hook. Did you mean '{_spellings(absent)[meant[0]]}'?"
        if marks and not marks.get("optionalhook"):
            return f"it marks '{hook}' with @hookimpl, but there is no such hook"
    return None


def _spellings(hooks: Sequence[str]) -> dict[str, str]:
    return {spelling: hook for hook in hooks for spelling in (hook.replace("get_", ""), hook.replace("_", ""))}


def _implements(plugin: object, hook: str) -> bool:
    return inspect.getattr_static(plugin, hook, None) not in (None, vars(ExecutionProvider).get(hook))


def _check_signature(hook: str, signature: inspect.Signature) -> str | None:
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        if parameter.name not in HOOKS[hook]:
            return f"its hook '{hook}' takes '{parameter.name}', but the arguments are {', '.join(HOOKS[hook])}"
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or parameter.default is not parameter.empty:
            return f"its hook '{hook}' must take '{parameter.name}' as a plain argument with no default"
    return None
