"""The global random generators of NumPy and Python, from which a layer may draw, for example to skip itself."""

import contextlib
import random
from typing import Any, ContextManager, Iterator, NamedTuple, Optional

import numpy as np


class HostRandomState(NamedTuple):
    numpy_state: Any
    python_state: Any

    @classmethod
    def capture(cls) -> "HostRandomState":
        return cls(np.random.get_state(), random.getstate())

    def restore(self) -> None:
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)

    def equals(self, other: "HostRandomState") -> bool:
        return self.python_state == other.python_state and all(map(np.array_equal, self.numpy_state, other.numpy_state))


@contextlib.contextmanager
def fork_host_random() -> Iterator[None]:
    """Have the generators repeat, after a `with` block, the numbers that they gave inside it."""
    state = HostRandomState.capture()
    try:
        yield
    finally:
        state.restore()


def repeat_host_random(state: Optional[HostRandomState], is_recomputation: bool) -> ContextManager[object]:
    """Have a run draw the numbers that follow `state`, if there is one. A recomputation consumes none."""
    stack = contextlib.ExitStack()
    if state is not None:
        if is_recomputation:
            stack.enter_context(fork_host_random())
        state.restore()
    return stack
