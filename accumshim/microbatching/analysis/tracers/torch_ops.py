"""The torch operators that are known to keep samples apart, and the axes along which each one works."""

from typing import Dict

import torch

from ....framework_types import FrameworkObject, Structure, Tensor
from ..trace import Operand, OpKind, index_op_kinds, split_names

# Operators that torch tags as pointwise are nonlinear, unless they are listed. An in-place one has the same entry.
_OP_KINDS = index_op_kinds(
    {
        OpKind.LINEAR: """add sub rsub neg clone detach alias lift_fresh _to_copy copy t transpose permute squeeze
            unsqueeze slice select narrow split split_with_sizes unsafe_split unbind cat stack where masked_fill gather
            index_select index embedding scatter scatter_add flip roll cumsum tril triu constant_pad_nd unfold
            reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
            avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d
            upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
            _upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_nearest_exact2d im2col pixel_shuffle
            pixel_unshuffle view_as_real view_as_complex complex _conj _fft_c2c _fft_r2c _fft_c2r arange""",
        OpKind.BROADCAST: """expand full zeros ones empty empty_strided scalar_tensor full_like zeros_like ones_like
            empty_like new_full new_zeros new_ones new_empty new_empty_strided fill zero""",
        OpKind.TILE: "repeat",
        OpKind.RESHAPE: "view _unsafe_view _reshape_alias",
        OpKind.PRODUCT: "mul mm bmm mv dot",
        OpKind.QUOTIENT: "div true_divide",
        OpKind.SUM: "sum",
        OpKind.MEAN: "mean",
        OpKind.NONLINEAR: """addmm baddbmm convolution gelu mish hardswish hardsigmoid hardtanh leaky_relu elu softplus
            log_sigmoid_forward _prelu_kernel floor_divide glu amax amin max min argmax argmin all any prod var std
            var_mean std_mean logsumexp linalg_vector_norm count_nonzero _softmax _log_softmax _safe_softmax cumprod
            cummax cummin logcumsumexp sort topk max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
            native_layer_norm native_group_norm _fused_rms_norm native_batch_norm _native_batch_norm_legit
            _native_batch_norm_legit_no_training cudnn_batch_norm grid_sampler_2d cudnn_grid_sampler
            _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
            _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""",
        OpKind.RANDOM: """rand randn randint rand_like randn_like randint_like bernoulli normal uniform exponential
            native_dropout multinomial poisson _standard_gamma binomial""",
        OpKind.SHUFFLE: "randperm",
    }
)
# These index along their `dim` argument. For the others that have one, it is either reduced or listed below.
_INDEXING_OPS = split_names(
    """slice select narrow split split_with_sizes unsafe_split unbind cat gather index_select scatter scatter_add"""
)
_MIXING_OPS = split_names(
    """flip roll cumsum cumprod cummax cummin logcumsumexp sort topk _softmax _log_softmax _safe_softmax glu unfold
    _fft_c2c _fft_r2c _fft_c2r"""
)
_SPATIAL_OP_PARTS = ("convolution", "pool", "upsample", "_pad", "im2col", "shuffle", "grid_sampler", "group_norm")
# These use only the shape and the dtype of their first argument.
TEMPLATE_OPS = split_names(
    """copy fill zero uniform exponential full_like zeros_like ones_like empty_like rand_like randn_like randint_like
    new_full new_zeros new_ones new_empty new_empty_strided"""
)
SELECTOR_ARGUMENTS = {"condition", "mask", "index", "indices", "alpha"}
OFFSET_ARGUMENTS = {"shifts", "diagonal", "index", "start"}  # integers that do not show in the output's shape
_NUMERIC_ARGUMENT_TYPES = ("Tensor", "number", "float", "Optional[number]", "Optional[float]")


def get_op_kind(name: str, function: FrameworkObject, arguments: Dict[str, Structure], output: Tensor) -> OpKind:
    if output.layout != torch.strided:
        return OpKind.UNLISTED
    is_truncated = name == "_to_copy" and not output.is_floating_point()
    is_truncated = is_truncated and (arguments["self"].is_floating_point() or output.dtype == torch.bool)
    if is_truncated or arguments.get("rounding_mode") or (name == "scatter" and "reduce" in arguments):
        return OpKind.NONLINEAR
    if name == "copy":
        return OpKind.BROADCAST
    is_pointwise = torch.Tag.pointwise in function.tags
    return _OP_KINDS.get(name, OpKind.NONLINEAR if is_pointwise else OpKind.UNLISTED)


def add_axes(
    name: str, parameter_index: int, operand: Operand, arguments: Dict[str, Structure], tensor: Tensor
) -> Operand:
    """Return `operand` with the axes along which the operator mixes or indexes it."""
    if "attention" in name:
        return operand._replace(mixed_axes=[-2, -1])
    if name == "embedding":
        return operand._replace(indexed_axes=[0]) if parameter_index == 0 else operand
    if parameter_index > 0:
        return operand

    default_axis = -1 if name in ("sort", "topk", "glu") else 0
    axes = next((arguments[key] for key in ("dim", "dims", "dimension") if key in arguments), default_axis)
    axes = [axes] if isinstance(axes, int) else list(axes or range(tensor.ndim))
    if name == "slice":
        return _add_slice_axes(operand, arguments, axes[0], tensor)
    if name in _INDEXING_OPS:
        return operand._replace(indexed_axes=axes)
    if name in _MIXING_OPS:
        return operand._replace(mixed_axes=range(tensor.ndim) if name == "roll" and "dims" not in arguments else axes)
    if name == "index":
        return operand._replace(indexed_axes=[axis for axis, x in enumerate(arguments["indices"]) if x is not None])
    if name == "constant_pad_nd":
        amounts = arguments["pad"]  # in pairs, from the last axis on
        return operand._replace(indexed_axes=[-1 - index // 2 for index, amount in enumerate(amounts) if amount])
    if name in ("tril", "triu"):
        return operand._replace(mixed_axes=[-2, -1])
    if name == "multinomial":
        return operand._replace(mixed_axes=[-1])
    if name in ("native_layer_norm", "_fused_rms_norm"):
        return operand._replace(mixed_axes=range(-len(arguments["normalized_shape"]), 0))
    if "batch_norm" in name and arguments.get("training"):
        return operand._replace(mixed_axes=[0, *range(2, tensor.ndim)])
    if any(part in name for part in _SPATIAL_OP_PARTS):
        return operand._replace(indexed_axes=range(1, tensor.ndim))
    return operand


def _add_slice_axes(operand: Operand, arguments: Dict[str, Structure], axis: int, tensor: Tensor) -> Operand:
    end = arguments.get("end")
    has_open_end = end is None or end > 2**62 or end == tensor.shape[axis]
    is_entire_axis = not arguments.get("start") and arguments.get("step", 1) == 1 and has_open_end
    return operand if is_entire_axis else operand._replace(indexed_axes=[axis])


def is_numeric_operand(parameter: FrameworkObject) -> bool:
    """Other integers are axes or lengths."""
    return str(parameter.type) in _NUMERIC_ARGUMENT_TYPES or parameter.name in ("low", "high")
