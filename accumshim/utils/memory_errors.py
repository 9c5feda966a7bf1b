"""Recognizes failed allocations that a framework reports as a general error."""

_PHRASES = (
    *("out of memory", "resource_exhausted", "can't allocate memory", "bad_alloc"),
    "could not create a primitive",  # oneDNN
    # cuDNN and cuBLAS: a workspace or an RNN's reserve space
    *("_status_alloc_failed", "cudnn_status_internal_error_device_allocation_failed"),
    *("failed to call dornn", "failed to call thenrnn", "failed to get convolution algorithm", "no algorithm worked"),
    "failed to determine best cudnn convolution algorithm",  # XLA's autotuner
)


def is_allocation_failure_message(message: str) -> bool:
    """Some of these messages have other causes too. Then a smaller batch fails as well, and the error is raised."""
    return any(phrase in message.lower() for phrase in _PHRASES)
