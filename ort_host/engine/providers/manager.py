"""The providers of one session, and the only way in which the host calls their hooks."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pluggy

from ort_host.engine.providers.discovery import check_provider, origin_of
from ort_host.engine.providers.hooks import Plugins, check_hooks
from ort_host.errors import EPFail, Error, Fail
from ort_host.sdk import Allocator, Device, ExecutionProvider, KernelRegistry, MemoryInfo, Node, Tensor
from ort_host.sdk._transfers import COMPUTE_QUEUE


class ProviderHooks:
    """Calls the hooks of one provider, through the tool plugins that wrap them."""

    def __init__(self, provider: ExecutionProvider, plugins: Plugins) -> None:
        self.provider = provider
        self.type = provider.type
        self.device = provider.device
        self.allocators: Sequence[Allocator] = ()
        self._plugins = plugins
        self._callers: dict[str, pluggy.HookCaller] = {}

    @property
    def origin(self) -> str:
        """Only for messages, because it reads the distribution's metadata."""
        return origin_of(self.provider)

    def call(self, hook: str, **arguments: Any) -> Any:
        """Calls a hook, and blames the provider for any exception that is not one of ours."""
        try:
            return self.call_bare(hook, **arguments)
        except Error:
            raise
        except Exception as error:
            raise self.fault(hook, f"raised {error!r}") from error

    def call_bare(self, hook: str, **arguments: Any) -> Any:
        return self._caller(hook)(provider=self.provider, **arguments)

    def implements(self, *hooks: str) -> bool:
        """Whether the provider, a default or a tool plugin answers any of these hooks."""
        return any(self._caller(hook).get_hookimpls() for hook in hooks)

    def is_wrapped(self, hook: str) -> bool:
        return any(each.wrapper or each.hookwrapper for each in self._caller(hook).get_hookimpls())

    def call_for_list(self, hook: str, kind: builtins.type, **arguments: Any) -> Sequence[Any]:
        return self.check_list(hook, kind, self.call(hook, **arguments))

    def check_list(self, hook: str, kind: builtins.type, results: object) -> Sequence[Any]:
        if not isinstance(results, (list, tuple)):
            raise self.fault(hook, f"returned {type(results).__name__}, not a list of {kind.__name__}")
        for result in results:
            if not isinstance(result, kind):
                raise self.fault(hook, f"returned a list with {type(result).__name__} in it, not {kind.__name__}")
        return results

    def fault(self, hook: str, what: str) -> EPFail:
        return EPFail(f"{self.origin}: its hook '{hook}' {what}")

    def kernel_registry(self) -> KernelRegistry | None:
        registry = self.call("kernel_registry")
        if registry is not None and not isinstance(registry, KernelRegistry):
            raise self.fault("kernel_registry", f"returned {type(registry).__name__}, not a KernelRegistry")
        if registry is not None and registry.provider_type != self.type:
            raise self.fault("kernel_registry", f"returned the kernels of {registry.provider_type}")
        return registry

    def allocator_on(self, device: Device) -> Allocator | None:
        return next((allocator for allocator in self.allocators if allocator.info.device == device), None)

    def can_copy(self, source: Device, target: Device) -> bool:
        return bool(self.call("can_copy", source=source, target=target))

    def copy_tensor(self, src: Tensor, dst: Tensor, queue_id: int) -> None:
        self.call("copy_tensor", src=src, dst=dst, queue_id=queue_id)

    def sync(self) -> None:
        self.call("sync")

    def record_event(self, queue_id: int) -> object:
        return self.call("record_queue_event", queue_id=queue_id)

    def wait_event(self, event: object, queue_id: int | None) -> None:
        self.call("wait_queue_event", event=event, queue_id=queue_id)

    def finish(self, queue_id: int = COMPUTE_QUEUE, waiter: int | None = None) -> None:
        """Makes the queue `waiter`, or else the caller, wait for all that is now on a queue."""
        if (event := self.record_event(queue_id)) is None:
            self.sync()
        else:
            self.wait_event(event, waiter)

    def _caller(self, hook: str) -> pluggy.HookCaller:
        if hook not in self._callers:
            self._callers[hook] = self._plugins.caller_for(self.provider, hook)
        return self._callers[hook]


class ExecutionProviders:
    """A session's providers, in priority order, registered with its tool plugins in a pluggy manager of its own."""

    def __init__(self, tools: Mapping[str, object] | None = None) -> None:
        self.hooks: list[ProviderHooks] = []
        self.assignments: Mapping[Node, str] = {}
        self._plugins = Plugins()
        self._tools = {f"the tool plugin {name}": tool for name, tool in (tools or {}).items()}
        for origin, tool in self._tools.items():
            if fault := check_hooks(tool):
                raise EPFail(f"{origin} cannot be used: {fault}")
            self._plugins.register(tool, origin, partial(str, origin))

    def __iter__(self) -> Iterator[ExecutionProvider]:
        return (hooks.provider for hooks in self.hooks)

    def __len__(self) -> int:
        return len(self.hooks)

    @property
    def allocators(self) -> list[Allocator]:
        return [allocator for hooks in self.hooks for allocator in hooks.allocators]

    def add(self, provider: ExecutionProvider, shared_allocators: Sequence[Allocator] = ()) -> None:
        """Appends a provider. One whose type or allocator is already present is refused, and nothing changes."""
        if not isinstance(getattr(provider, "type", None), str):
            raise EPFail(f"the provider class {type(provider).__name__} must set `type` to its name")
        if self.get(provider.type):
            raise Fail(f"the provider {provider.type} has already been added")
        if fault := check_provider(type(provider)):
            raise EPFail(f"{origin_of(provider)} cannot be used: {fault}")
        if hasattr(provider, "record_queue_event") and not hasattr(provider, "wait_queue_event"):
            raise EPFail(f"{origin_of(provider)} cannot be used: it has 'record_queue_event' but no 'wait_queue_event'")
        if not isinstance(provider.device, Device):
            raise EPFail(f"{origin_of(provider)} cannot be used: its `device` is {provider.device!r}, not a Device")
        hooks = ProviderHooks(provider, self._plugins)
        self._plugins.register(provider, provider.type, partial(origin_of, provider))
        self._plugins.providers.append(provider)
        try:
            self._read_allocators(hooks, shared_allocators)
        except Error:
            self._plugins.manager.unregister(self._plugins.providers.pop())
            raise
        self.hooks.append(hooks)
        for present in self.hooks:
            present._callers.clear()

    def get(self, key: str | Node | MemoryInfo) -> ExecutionProvider | None:
        """The provider of a type, the one that took a node, or the one that has an allocator with this memory info."""
        wanted = self.assignments.get(key) if isinstance(key, Node) else key
        for hooks in self.hooks:
            if wanted == hooks.type or any(wanted == allocator.info for allocator in hooks.allocators):
                return hooks.provider
        return None

    def implement(self, hook: str) -> bool:
        return bool(self._plugins.implementers(hook))

    def call_all(self, hook: str, **arguments: Any) -> list[tuple[str, Any]]:
        """Calls a hook that is for no one provider: on the tool plugins, then the providers. Says who returned what."""
        manager, implementers = self._plugins.manager, self._plugins.implementers(hook)
        results = []
        providers = [(hooks.origin, hooks.provider) for hooks in self.hooks if hooks.provider in implementers]
        for origin, plugin in [*self._tools.items(), *providers]:
            if plugin not in implementers:
                continue
            caller = manager.subset_hook_caller(hook, [other for other in implementers if other is not plugin])
            try:
                results += [(origin, result) for result in caller(**arguments)]
            except Error:
                raise
            except Exception as error:
                raise EPFail(f"{origin}: its hook '{hook}' raised {error!r}") from error
        return results

    def _read_allocators(self, hooks: ProviderHooks, shared: Sequence[Allocator]) -> None:
        hooks.allocators = hooks.call_for_list("allocators", Allocator)
        for allocator in hooks.allocators:
            if allocator not in shared and (owner := self.get(allocator.info)):
                raise Fail(f"{hooks.origin} has the allocator {allocator.info}, which {owner.type} has already")
        if shared:
            hooks.call("register_allocator", shared=shared)
            hooks.allocators = hooks.call_for_list("allocators", Allocator)
