"""Temporary patches of functions and attributes, with several threads and overlapping scopes."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

from accumshim.utils.patching import patch_attributes, patch_functions, propagate_patches


def create_module():
    module = types.ModuleType("shared")
    module.get_name = lambda: "original"
    return module


def run_in_new_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def test_function_patch_is_thread_local_unless_propagated():
    module = create_module()
    with patch_functions(module, get_name=lambda original: original() + " wrapped"):
        assert module.get_name() == "original wrapped"
        assert run_in_new_thread(propagate_patches(module.get_name)) == "original wrapped"
        assert run_in_new_thread(module.get_name) == "original"


def test_function_patches_of_two_threads_can_exit_in_entry_order():
    module = create_module()
    original_function = module.get_name
    barrier = threading.Barrier(2, timeout=10)

    def run_second_thread():
        barrier.wait()  # The first thread has entered its scope.
        with patch_functions(module, get_name=lambda original: "second"):
            barrier.wait()  # Both threads are in their scopes.
            barrier.wait()  # The first thread has exited its scope.
            return module.get_name()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_second_thread)
        with patch_functions(module, get_name=lambda original: "first"):
            barrier.wait()
            barrier.wait()
            assert module.get_name() == "first"
        barrier.wait()
        assert future.result() == "second"
    assert module.get_name is original_function


def test_attribute_patches_on_one_object_can_exit_in_any_order():
    target = types.SimpleNamespace(name="original")
    first_patch = patch_attributes(target, name="first")
    second_patch = patch_attributes(target, name="second")
    first_patch.__enter__()
    second_patch.__enter__()
    first_patch.__exit__(None, None, None)
    assert target.name == "second"
    second_patch.__exit__(None, None, None)
    assert target.name == "original"
