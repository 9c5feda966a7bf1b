"""Gradient accumulation for every Keras and TensorFlow release, with the same weights as training on a large batch."""

from .batch_norm import adjust_batch_norm
from .detection import detect
from .microbatching import get_split_plan, in_pieces, split_batches
from .microbatching.errors import SplitError
from .microbatching.plan import SplitPlan
from .optimizers import AdamAccumulate, SGDAccumulate, accumulate, custom_objects, stop_accumulating
from .optimizers import register_custom_objects as _register_custom_objects
from .saving.checkpoints import adopt_checkpoint

__version__ = "0.3.0.dev0"
__all__ = [
    "AdamAccumulate",
    "SGDAccumulate",
    "SplitError",
    "SplitPlan",
    "accumulate",
    "adjust_batch_norm",
    "adopt_checkpoint",
    "custom_objects",
    "detect",
    "get_split_plan",
    "in_pieces",
    "split_batches",
    "stop_accumulating",
]

_register_custom_objects()
