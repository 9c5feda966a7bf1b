"""Overrides the behavior of framework objects at run time.

Use the narrowest tool that works:

1. `create_proxy` overrides methods on a second object, so other code sees no change.
2. `patch_attributes` temporarily replaces attributes of one instance.
3. `patch_functions` temporarily wraps functions of a module or a class, for the current thread.
4. `patch_permanently` wraps such a function for all threads, until the process ends.
"""

import contextlib
import copy
import functools
import threading
import types
from typing import Any, Callable, ContextManager, Dict, Iterator, List, NamedTuple, Tuple, TypeVar

_T = TypeVar("_T")
Wrapper = Callable[..., object]  # called as `wrapper(original, *args, **kwargs)`
_AttributeKey = Tuple[int, str]  # the id of an object, and the name of its attribute
_WrappersByAttribute = Dict[_AttributeKey, Tuple[Wrapper, ...]]


class _PatchedAttribute(NamedTuple):
    original: object  # _MISSING if the object's `__dict__` had no such entry
    replacements: List[object]  # one for each active patch. The last is in effect


class _ThreadState(threading.local):
    wrappers: _WrappersByAttribute = {}  # replaced, never modified in place


_MISSING = object()
_lock = threading.Lock()
_patched_attributes: Dict[_AttributeKey, _PatchedAttribute] = {}
_thread_state = _ThreadState()


def share_attributes(cls: type, source: object) -> Any:
    """Return a new instance of `cls` whose `__dict__` is the same object as that of `source`, without `__init__`."""
    instance: object = object.__new__(cls)
    rebind_attributes(instance, source)
    return instance


def rebind_attributes(target: object, source: object) -> None:
    """Replace the `__dict__` of `target` with that of `source`, so that both have the same attributes from now on."""
    object.__setattr__(target, "__dict__", vars(source))


def copy_attributes(source: _T) -> _T:
    """Return a shallow copy of `source` that also has separate copies of its lists, dicts and sets."""
    instance = object.__new__(type(source))
    for name, value in vars(source).items():
        is_container = isinstance(value, (dict, list, set))
        vars(instance)[name] = copy.copy(value) if is_container else value
    return instance


def set_untracked_attribute(instance: object, name: str, value: object) -> None:
    """Set an attribute without calling `__setattr__`, in which Keras tracks and wraps the values that it saves."""
    vars(instance)[name] = value


def create_proxy(instance: object, *mixins: type, owner: object = None) -> Any:
    """Return a second object with the same `__dict__` as `instance`, whose methods `mixins` override.

    Args:
        instance: The object to proxy. It is not modified.
        *mixins: Classes that precede the class of `instance` in the method resolution order.
        owner: Available to the mixins as `self.owner`. It is the only attribute that `instance` does not share.

    Raises:
        RuntimeError: If a mixin defines a name that `instance` lacks.
    """
    for mixin in mixins:
        for name in vars(mixin):
            if not name.startswith("__"):
                _validate_attribute_exists(instance, name)
    base_class: type = type(instance)
    reported_class: type = instance.__class__
    proxy = share_attributes(_get_proxy_class(mixins, base_class, reported_class), instance)
    object.__setattr__(proxy, "owner", owner)
    return proxy


@functools.lru_cache(maxsize=None)
def _get_proxy_class(mixins: Tuple[type, ...], base_class: type, reported_class: type) -> type:
    # If `__class__` returned this subclass, `super(self.__class__, self)` would recurse infinitely.
    namespace = {"__slots__": ("owner",), "__class__": property(lambda self: reported_class)}
    return type(base_class.__name__, (*mixins, base_class), namespace)


@contextlib.contextmanager
def patch_attributes(instance: object, **replacements: object) -> Iterator[None]:
    """Replace attributes of one instance inside a `with` block.

    Raises:
        TypeError: If `instance` is a class or a module.
        RuntimeError: If `instance` lacks one of the attributes.
    """
    if isinstance(instance, (type, types.ModuleType)):
        raise TypeError(
            "`instance` must not be a class or a module, which all threads share. Use `patch_functions` instead. "
            f"Received: instance={instance!r}."
        )
    with contextlib.ExitStack() as stack:
        for name, value in replacements.items():
            stack.enter_context(_patch_with_value(instance, name, value))
        yield


@contextlib.contextmanager
def patch_functions(target: object, **wrappers: Wrapper) -> Iterator[None]:
    """Wrap functions or property getters of a module or a class inside a `with` block, for the current thread only.

    Args:
        target: The module or class.
        **wrappers: For each function name, the callable that receives its calls as `wrapper(original, *arguments)`.

    Raises:
        RuntimeError: If `target` lacks one of the functions.
    """
    thread_wrappers = dict(_thread_state.wrappers)
    with contextlib.ExitStack() as stack:
        for name, wrapper in wrappers.items():
            stack.enter_context(_patch_attribute(target, name, functools.partial(_get_dispatcher, target, name)))
            key = (id(target), name)
            thread_wrappers[key] = (*thread_wrappers.get(key, ()), wrapper)
        stack.enter_context(_use_thread_wrappers(thread_wrappers))
        yield


def propagate_patches(function: Callable[..., _T]) -> Callable[..., _T]:
    """Bind this thread's `patch_functions` wrappers to `function`, which tf.distribute runs in a replica's thread."""
    thread_wrappers = _thread_state.wrappers

    def call_with_patches(*args: object) -> _T:
        with _use_thread_wrappers(thread_wrappers):
            return function(*args)

    return skip_autograph(call_with_patches)


def patch_permanently(target: object, name: str, wrapper: Wrapper) -> None:
    """Redirect all later calls of a module's or a class' function to `wrapper(original, *arguments)`, in all threads.

    Raises:
        RuntimeError: If `target` has no attribute `name`.
    """
    _validate_attribute_exists(target, name)
    original = getattr(target, name)

    @functools.wraps(original)
    def call_wrapper(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    setattr(target, name, skip_autograph(call_wrapper))


def skip_autograph(function: _T) -> _T:
    """Have AutoGraph call `function` unconverted. Unlike `do_not_convert`, this keeps it enabled for user layers."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    setattr(function, "__ag_compiled", True)  # the marker before TF 2.1
    return function


def _validate_attribute_exists(target: object, name: str) -> None:
    """Raise if a new release has renamed `name`, because overriding the old name would silently have no effect."""
    # The instance is queried last, because that evaluates a property.
    is_defined = name in vars(target) or hasattr(type(target), name)
    if is_defined or hasattr(target, name):
        return
    target_name = getattr(target, "__name__", type(target).__name__)
    raise RuntimeError(
        f"accumshim has to override `{name}` of {target_name}, which this release of the framework lacks. Upgrade "
        "accumshim, or install a release that its documentation lists."
    )


def _patch_with_value(target: object, name: str, value: object) -> ContextManager[None]:
    return _patch_attribute(target, name, lambda active_replacements: value)


@contextlib.contextmanager
def _patch_attribute(target: object, name: str, get_replacement: Callable[[List[object]], object]) -> Iterator[None]:
    """Replace one attribute. Overlapping patches may end in any order, and the last to end restores the original.

    `get_replacement` is called under the lock, with the replacements of the other active patches.
    """
    _validate_attribute_exists(target, name)
    key = (id(target), name)
    with _lock:
        if key not in _patched_attributes:
            _patched_attributes[key] = _PatchedAttribute(vars(target).get(name, _MISSING), [])
        original, replacements = _patched_attributes[key]
        replacement = get_replacement(replacements)
        replacements.append(replacement)
        _write_attribute(target, name, replacement)
    try:
        yield
    finally:
        with _lock:
            last_index = max(index for index, value in enumerate(replacements) if value is replacement)
            del replacements[last_index]
            if replacements:
                _write_attribute(target, name, replacements[-1])
            else:
                _write_attribute(target, name, original)
                del _patched_attributes[key]


def _write_attribute(target: object, name: str, value: object) -> None:
    """Set an attribute without Keras' attribute tracking, or delete it if `value` is `_MISSING`."""
    if isinstance(target, type):  # the `__dict__` of a class is read-only
        if value is _MISSING:
            delattr(target, name)
        else:
            setattr(target, name, value)
    elif value is _MISSING:
        vars(target).pop(name, None)
    else:
        set_untracked_attribute(target, name, value)


def _get_dispatcher(target: object, name: str, active_dispatchers: List[object]) -> object:
    """Return the function that applies the calling thread's wrappers. All patches of one attribute share it."""
    if active_dispatchers:
        return active_dispatchers[0]
    original = getattr(target, name)
    attribute_property = original if isinstance(original, property) else None
    if attribute_property is not None:
        original = attribute_property.fget
    key = (id(target), name)

    @functools.wraps(original)
    def dispatch(*args: object, **kwargs: object) -> object:
        function = original
        for wrapper in _thread_state.wrappers.get(key, ()):
            function = functools.partial(wrapper, function)
        return function(*args, **kwargs)

    dispatcher = skip_autograph(dispatch)
    return dispatcher if attribute_property is None else attribute_property.getter(dispatcher)


@contextlib.contextmanager
def _use_thread_wrappers(wrappers: _WrappersByAttribute) -> Iterator[None]:
    previous_wrappers = _thread_state.wrappers
    _thread_state.wrappers = wrappers
    try:
        yield
    finally:
        _thread_state.wrappers = previous_wrappers
