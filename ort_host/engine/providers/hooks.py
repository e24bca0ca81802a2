"""pluggy, without the defaults that would let a plugin's mistake pass in silence."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import pluggy

from ort_host.errors import EPFail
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
    name: spec.__code__.co_varnames
    for name, spec in vars(_hookspecs).items()
    if inspect.isfunction(spec) and hasattr(spec, "ort_host_spec")
}


class HookManager(pluggy.PluginManager):
    def __init__(self) -> None:
        super().__init__("ort_host")
        self.add_hookspecs(_hookspecs)

    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """A method with a hook's name is that hook, with or without `@hookimpl`."""
        if name.startswith("__") or (name not in HOOKS and _is_inherited(type(plugin), name)):
            return None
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


class Plugins:
    """One session's pluggy manager. That is full of reference cycles, so this lets go of the plugins when dropped."""

    def __init__(self) -> None:
        self.manager = HookManager()
        self.defaults = Defaults()
        self.providers: list[ExecutionProvider] = []
        self.manager.register(self.defaults)

    def __del__(self) -> None:
        for plugin in self.manager.get_plugins():
            self.manager.unregister(plugin)

    def register(self, plugin: object, name: str, origin: Callable[[], str]) -> None:
        try:
            self.manager.register(plugin, name)
        except (pluggy.PluginValidationError, ValueError) as error:
            raise EPFail(f"{origin()} cannot be used: {error}") from error

    def implementers(self, hook: str) -> list[object]:
        return [implementation.plugin for implementation in getattr(self.manager.hook, hook).get_hookimpls()]

    def caller_for(self, provider: ExecutionProvider, hook: str) -> pluggy.HookCaller:
        """Calls the tool plugins and one provider, or the default if that has no such hook."""
        stays = provider if provider in self.implementers(hook) else self.defaults
        others = [plugin for plugin in (self.defaults, *self.providers) if plugin is not stays]
        return self.manager.subset_hook_caller(hook, others)


def check_hooks(plugin: object) -> str | None:
    """What is wrong with the hooks of a plugin's class, instance or module, if anything."""
    for name, function in _own_functions(plugin):
        marks = getattr(function, "ort_host_impl", None)
        hook = (marks and marks.get("specname")) or name
        if hook in HOOKS:
            if fault := _check_signature(hook, inspect.signature(function)):
                return fault
        elif not marks:
            candidates = () if hasattr(ExecutionProvider, name) else HOOKS
            meant = [known for known in candidates if _is_misspelling(name, known) and not _implements(plugin, known)]
            if meant:
                return f"it has '{name}', which is not a hook. Did you mean '{meant[0]}'?"
        elif not marks.get("optionalhook"):
            import difflib

            [nearest] = difflib.get_close_matches(hook, HOOKS, 1, 0)
            return f"it marks '{hook}' with @hookimpl, but there is no such hook. The nearest is '{nearest}'."
    return None


def _own_functions(plugin: object) -> Iterator[tuple[str, Callable[..., object]]]:
    for name in dir(plugin):
        if name.startswith("_") or _is_inherited(plugin, name):
            continue
        found = inspect.getattr_static(plugin, name, None)
        function = found.__func__ if isinstance(found, staticmethod | classmethod) else found
        if inspect.isfunction(function):
            imported = inspect.ismodule(plugin) and function.__module__ != plugin.__name__
            if name in HOOKS or not imported:
                yield name, function


def _is_inherited(owner: object, name: str) -> bool:
    """Whether a provider class leaves this name to `ExecutionProvider`. It spares the slow look at most names."""
    bases = owner.__mro__ if isinstance(owner, type) else ()
    return next((base for base in bases if name in vars(base)), None) is ExecutionProvider


def _is_misspelling(name: str, hook: str) -> bool:
    """Case, underscores, a leading `get` and the order of letters do not count.

    A hook of several words may also lack a letter or have an ending. For one word that gives others, such as `synced`.
    """
    return _letters(name) in _misspellings(hook)


@cache
def _misspellings(hook: str) -> set[str]:
    spellings = [hook]
    if "_" in hook:
        spellings += [hook[:gap] + hook[gap + 1 :] for gap in range(len(hook))]
        spellings += [f"{hook}s", f"{hook}ed", f"{hook[:-1]}ies"]
    return {_letters(prefix + spelling) for spelling in spellings for prefix in ("", "get")}


def _letters(name: str) -> str:
    return "".join(sorted(name.lower().replace("_", "")))


def _implements(plugin: object, hook: str) -> bool:
    return inspect.getattr_static(plugin, hook, None) not in (None, vars(ExecutionProvider).get(hook))


def _check_signature(hook: str, signature: inspect.Signature) -> str | None:
    for parameter in signature.parameters.values():
        if parameter.name in ("self", "cls"):
            continue
        if parameter.name not in HOOKS[hook]:
            return f"its hook '{hook}' takes '{parameter.name}', but the arguments are {', '.join(HOOKS[hook])}"
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or parameter.default is not parameter.empty:
            return f"its hook '{hook}' must take '{parameter.name}' as a plain argument with no default"
    return None
