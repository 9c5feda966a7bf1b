"""Saves an OptimizerV2's incomplete accumulation cycle in a SavedModel, and restores all of it or raises.

The SavedModel loader creates every slot with its variable's shape and dtype. A row mask has another shape, and the
accumulated gradient of a half-precision or complex variable has another dtype. So each of those is encoded as one or
two slots that match the variable, and is decoded when it is restored.
"""

import weakref
from typing import Callable, Dict, List, MutableMapping, NamedTuple, Optional, Tuple

import tensorflow as tf

from ...core.buffers import VariableBuffers
from ...framework_types import FrameworkObject, GradsAndVars, SideEffects, Tensor, Variable
from ...ops.tensorflow import compat
from ...training.train_function import reset_train_function
from ...utils.call_stack import Caller, inspect_caller
from ..common.accumulator import RestoreRecord
from ..common.slot_variables import SlotVariableAdapter
from ..common.updater import BUFFER_PREFIX


class _SlotCodec(NamedTuple):
    """Converts between the buffers of one variable and a slot that has the variable's shape and dtype."""

    is_needed: Callable[[VariableBuffers], bool]
    encode: Callable[[VariableBuffers], Tensor]
    decode: Callable[[VariableBuffers, Tensor], None]  # assigns the buffers


def _is_half_precision(entry: VariableBuffers) -> bool:
    return entry.dtype in ("float16", "bfloat16")


def _create_half_word_codec(word_index: int) -> _SlotCodec:
    """A float32 consists of two 16-bit words, so two half-precision slots store it without rounding."""

    def split_words(entry: VariableBuffers) -> List[Tensor]:
        return list(tf.unstack(tf.bitcast(entry.gradient.read_value(), tf.uint16), axis=-1))

    def encode(entry: VariableBuffers) -> Tensor:
        return tf.bitcast(split_words(entry)[word_index], entry.dtype)

    def decode(entry: VariableBuffers, value: Tensor) -> None:
        words = split_words(entry)
        words[word_index] = tf.bitcast(value, tf.uint16)
        entry.gradient.assign(tf.bitcast(tf.stack(words, axis=-1), tf.float32))

    return _SlotCodec(_is_half_precision, encode, decode)


def _is_complex(entry: VariableBuffers) -> bool:
    return entry.imaginary_gradient is not None


def _encode_complex(entry: VariableBuffers) -> Tensor:
    return tf.cast(tf.complex(entry.gradient.read_value(), entry.imaginary_gradient.read_value()), entry.dtype)


def _decode_complex(entry: VariableBuffers, value: Tensor) -> None:
    entry.gradient.assign(tf.cast(tf.math.real(value), tf.float32))
    entry.imaginary_gradient.assign(tf.cast(tf.math.imag(value), tf.float32))


def _has_row_mask(entry: VariableBuffers) -> bool:
    if entry.row_mask is None:
        return False
    return entry.is_sparse or bool(entry.row_mask.numpy().any())


def _encode_row_mask(entry: VariableBuffers) -> Tensor:
    broadcastable_shape = [-1] + [1] * (len(entry.shape) - 1)
    mask = tf.reshape(tf.minimum(entry.row_mask.read_value(), 1.0), broadcastable_shape)
    return tf.cast(tf.broadcast_to(mask, entry.shape), entry.dtype)


def _decode_row_mask(entry: VariableBuffers, value: Tensor) -> None:
    if entry.row_mask is not None:
        first_column = tf.reshape(value, [entry.shape[0], -1])[:, 0]
        entry.row_mask.assign(tf.cast(tf.math.real(first_column), tf.float32))


# Saved files contain these slot names, so they never change.
_CODECS: Dict[str, _SlotCodec] = {
    BUFFER_PREFIX + "encoded_low_word": _create_half_word_codec(0),
    BUFFER_PREFIX + "encoded_high_word": _create_half_word_codec(1),
    BUFFER_PREFIX + "encoded_complex": _SlotCodec(_is_complex, _encode_complex, _decode_complex),
    BUFFER_PREFIX + "encoded_row_mask": _SlotCodec(_has_row_mask, _encode_row_mask, _decode_row_mask),
}

# By the id of the buffers and the slot name. An export requests each slot several times, and holds it until it ends.
_encoded_slots: MutableMapping[Tuple[int, str], Variable] = weakref.WeakValueDictionary()


class SavedModelAdapter(SlotVariableAdapter):
    def get_slot_names(self) -> List[str]:
        slot_names = list(self._accumulation.config.inner_optimizer.get_slot_names())
        if inspect_caller().is_exporting:
            slot_names.extend(_CODECS)
        return slot_names

    def get_slot(self, var: Variable, slot_name: str) -> Variable:
        if slot_name in _CODECS:
            return self._get_encoded_slot(var, slot_name)
        slot = self._accumulation.config.inner_optimizer.get_slot(var, slot_name)
        needs_encoding = slot_name.startswith(BUFFER_PREFIX) and (slot.shape, slot.dtype) != (var.shape, var.dtype)
        if needs_encoding and inspect_caller().is_exporting:
            raise KeyError(slot_name)  # the export omits it, and saves its encoded slots
        return slot

    def _get_encoded_slot(self, variable: Variable, slot_name: str) -> Variable:
        entry = self._accumulation.cycle.registry.get_buffers(variable)
        codec = _CODECS[slot_name]
        with compat.init_scope():
            if entry is None or not tf.executing_eagerly() or not codec.is_needed(entry):
                raise KeyError(slot_name)
            value = codec.encode(entry)
            cache_key = (id(entry), slot_name)
            slot = _encoded_slots.get(cache_key)
            if slot is None:
                slot = compat.create_local_variable(value, slot_name)
                _encoded_slots[cache_key] = slot
            slot.assign(value)
        return slot

    def _create_or_restore_slot_variable(
        self, slot_variable_position: FrameworkObject, slot_name: str, variable: Variable
    ) -> Optional[Variable]:
        state = self._accumulation
        if slot_name.startswith(BUFFER_PREFIX):
            state.restore_record.variables.append(variable)
        if slot_name not in _CODECS:
            return super()._create_or_restore_slot_variable(slot_variable_position, slot_name, variable)
        with compat.init_scope():
            if not state.cycle.is_buffered:
                self._add_buffers(inspect_caller())
            state.cycle.registry.register_variables([variable])
            entry = state.cycle.registry.get_buffers(variable)
            assert entry is not None
            slot = compat.create_local_variable(tf.zeros(entry.shape, entry.dtype), slot_name)
            slot_variable_position.restore(slot)
            _CODECS[slot_name].decode(entry, slot.read_value())
        return None  # the checkpoint has nothing left to assign

    def _accumulate_micro_batch(
        self, grads_and_vars: GradsAndVars, weight: Tensor, caller: Caller, is_all_reduced: bool = False
    ) -> SideEffects:
        state = self._accumulation
        if state.restore_record.has_counter:
            self._build_cycle([variable for _, variable in grads_and_vars], caller)
            self._validate_restored_cycle()
            state.restore_record = RestoreRecord()
        return super()._accumulate_micro_batch(grads_and_vars, weight, caller, is_all_reduced)

    def _validate_restored_cycle(self) -> None:
        """Raise a ValueError if a checkpoint had the counter but not the gradients, which are the model's slots."""
        state = self._accumulation
        entries = state.cycle.buffers.entries
        encoded_entries = [entry for entry in entries if _is_half_precision(entry) or _is_complex(entry)]
        restored_entries = {state.cycle.registry.get_buffers(variable) for variable in state.restore_record.variables}
        # A single variable may have had no gradient yet, so only a group without any restored buffer shows a loss.
        for group in (entries, encoded_entries):
            is_missing = bool(group) and restored_entries.isdisjoint(group)
            if is_missing and self.pending:
                for model in state.models:  # up to TF 2.3, a tf.function is unusable once its first trace has failed
                    reset_train_function(model)
                raise ValueError(
                    f"The restored state has {self.pending} pending micro-batches, but not their gradients for "
                    f"{group[0].variable.name}. The checkpoint lacks the model, or it is a SavedModel from accumshim "
                    "0.2.0 or earlier, which omits them for float16 and complex variables. Restore the model with "
                    "its optimizer, or call `optimizer.discard()` to continue without these micro-batches."
                )
