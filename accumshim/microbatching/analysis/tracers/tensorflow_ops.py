"""The TensorFlow ops that are known to keep samples apart, and the axes along which each one works."""

from typing import Dict, List, Optional, Sequence

import numpy as np
import tensorflow as tf

from ....framework_types import Array, Operation, Tensor
from ....ops.tensorflow.compat import get_static_value
from ..trace import Operand, OpKind, Role, Value, index_op_kinds, split_names

_OP_KINDS = index_op_kinds(
    {
        OpKind.EXTERNAL: "VariableV2 VarHandleOp HashTableV2 MutableHashTableV2 Placeholder PlaceholderWithDefault",
        OpKind.CONSTANT: "Const",
        OpKind.SHAPE: "Shape ShapeN Size Rank",
        OpKind.LINEAR: """Add AddV2 AddN Sub Neg BiasAdd Cast Identity StopGradient PreventGradient Snapshot
            CheckNumerics EnsureShape ReadVariableOp Transpose ExpandDims Squeeze StridedSlice Slice Split SplitV Pack
            Unpack ConcatV2 Pad PadV2 MirrorPad ReverseV2 ReverseSequence Roll Cumsum Select SelectV2 Gather GatherV2
            GatherNd ResourceGather MatrixBandPart Real Imag Complex FFT IFFT FFT2D IFFT2D RFFT IRFFT AvgPool AvgPool3D
            ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea ScaleAndTranslate DepthToSpace SpaceToDepth
            ExtractImagePatches Range Switch RefSwitch Merge Enter RefEnter Exit NextIteration LoopCond
            TensorListFromTensor TensorListSetItem""",
        OpKind.BROADCAST: "BroadcastTo Fill ZerosLike OnesLike TensorListReserve TensorListGetItem TensorListStack",
        OpKind.TILE: "Tile SpaceToBatchND BatchToSpaceND",
        OpKind.RESHAPE: "Reshape",
        OpKind.PRODUCT: "Mul MulNoNan MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
        OpKind.QUOTIENT: "RealDiv Div DivNoNan",
        OpKind.SUM: "Sum",
        OpKind.MEAN: "Mean",
        OpKind.NONLINEAR: """Abs Acos Acosh Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Digamma Elu Erf Erfc Exp Expm1
            Floor FloorDiv FloorMod Mod IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p Maximum Minimum Pow Reciprocal
            Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference Tan
            Tanh Xlogy Xlog1py Xdivy ClipByValue ComplexAbs Equal NotEqual Greater GreaterEqual Less LessEqual
            LogicalAnd LogicalNot LogicalOr BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift Bitcast All Any Max Min
            Prod ArgMax ArgMin OneHot Softmax LogSoftmax TopKV2 Cumprod Conv2D Conv3D DepthwiseConv2dNative
            Conv2DBackpropInput Conv3DBackpropInputV2 MaxPool MaxPool3D LRN FusedBatchNorm FusedBatchNormV2
            FusedBatchNormV3 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits LookupTableFindV2
            StringToHashBucketFast StringLower StaticRegexReplace AsString Bucketize RGBToHSV HSVToRGB AdjustContrastv2
            ImageProjectiveTransformV2 ImageProjectiveTransformV3 BroadcastArgs""",
        OpKind.RANDOM: """RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal Multinomial RandomGamma
            StatelessRandomUniform StatelessRandomUniformV2 StatelessRandomUniformInt StatelessRandomUniformIntV2
            StatelessRandomNormal StatelessRandomNormalV2 StatelessTruncatedNormal StatelessTruncatedNormalV2
            StatelessMultinomial StatelessRandomGammaV2 StatelessRandomGammaV3""",
        OpKind.SHUFFLE: "RandomShuffle StatelessShuffle",
    }
)
# By the names of the arguments in the ops' definitions.
_OUTPUT_SHAPE_ARGUMENTS = split_names("shape dims multiples input_sizes element_shape output_shape")
_SHAPE_ARGUMENTS = _OUTPUT_SHAPE_ARGUMENTS | split_names(
    """size size_splits num_elements end strides limit delta paddings crops block_shape depth"""
)
_RANDOM_STATE_ARGUMENTS = split_names("seed key counter alg")  # a generator advances by the size of each draw
_SELECTOR_ARGUMENTS = split_names(
    """condition indices index axis dim perm reduction_indices split_dim seq_lengths shift num_lower num_upper"""
)
_LAST_AXIS_OPS = split_names(
    """Softmax LogSoftmax TopKV2 SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits Multinomial
    StatelessMultinomial FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB"""
)
_SPATIAL_OP_PARTS = (
    "Conv",
    "Pool",
    "Resize",
    "ScaleAndTranslate",
    "Depth",
    "Space",
    "Patches",
    "LRN",
    "Image",
    "Contrast",
)
_ALL_AXES = range(8)  # axes wrap around the rank


def get_op_kind(op: Operation) -> OpKind:
    is_truncated = op.type in ("Cast", "Div") and not op.outputs[0].dtype.is_floating
    if is_truncated and (op.type == "Div" or op.inputs[0].dtype.is_floating or op.outputs[0].dtype.is_bool):
        return OpKind.NONLINEAR
    return _OP_KINDS.get(op.type, OpKind.UNLISTED)


def get_fill_value(op: Operation) -> Optional[Array]:
    """Return the constant with which an op fills a static shape, and None for any other op."""
    if op.type not in ("Fill", "ZerosLike", "OnesLike") or not op.outputs[0].shape.is_fully_defined():
        return None
    return get_static_value(op.inputs[1]) if op.type == "Fill" else np.array(int(op.type == "OnesLike"))


def create_operands(op: Operation, values: Sequence[Value]) -> List[Operand]:
    """Return the operands of `op`, whose inputs have these `values` in the trace."""
    if op.type in ("ZerosLike", "OnesLike", "PlaceholderWithDefault"):
        return []
    if op.type in ("Switch", "RefSwitch"):
        return [Operand(values[0]), Operand(values[1], Role.CONTROL)]
    if op.type not in _OP_KINDS:
        return list(map(Operand, values))

    names = _get_argument_names(op)
    tensors = dict(zip(names, op.inputs))
    operands = []
    for name, value in zip(names, values):
        if name in _OUTPUT_SHAPE_ARGUMENTS and op.outputs[0].shape.is_fully_defined():
            continue
        if name in _SHAPE_ARGUMENTS or name in _RANDOM_STATE_ARGUMENTS:
            operands.append(Operand(value, Role.SHAPE))
        elif name in ("begin", "start"):  # unlike the end, it does not show in the output's shape
            operands.append(Operand(value, Role.CONTROL))
        elif name in _SELECTOR_ARGUMENTS:
            operands.append(Operand(value, Role.SELECTOR))
        else:
            is_first = not any(operand.role is Role.DATA for operand in operands)
            is_like_first = op.type == "ConcatV2" or name == "out_backprop"
            indexed_axes = _get_indexed_axes(op, tensors) if is_first or is_like_first else ()
            mixed_axes = _get_mixed_axes(op, tensors, len(operands)) if is_first or op.type == "Einsum" else ()
            if mixed_axes == _ALL_AXES:  # they are not known, which proves nothing either way
                indexed_axes, mixed_axes = _ALL_AXES, ()
            operands.append(Operand(value, Role.DATA, mixed_axes, indexed_axes))
    return operands


def _get_argument_names(op: Operation) -> List[str]:
    """Return the name of each input. A list argument has several inputs."""
    names = []
    for argument in op.op_def.input_arg:
        names += [argument.name] * (op.get_attr(argument.number_attr) if argument.number_attr else 1)
    return names


def _get_attribute(op: Operation, name: str) -> int:
    """Return an integer attribute that older releases lack, where it is 0."""
    return int(op.get_attr(name)) if name in op.node_def.attr else 0


def _get_shape(tensor: Tensor) -> List[Optional[int]]:
    return list(tensor.shape.as_list()) if tensor.shape.ndims is not None else []


def _get_axes(tensor: Tensor) -> Sequence[int]:
    axes = get_static_value(tensor)
    return _ALL_AXES if axes is None else np.ravel(axes).tolist()


def _get_indexed_axes(op: Operation, tensors: Dict[str, Tensor]) -> Sequence[int]:
    if op.type in ("ConcatV2", "GatherV2"):
        return _get_axes(tensors["axis"])
    if op.type in ("Split", "SplitV"):
        return _get_axes(tensors["split_dim"])
    if op.type == "Unpack":
        return [op.get_attr("axis")]
    if op.type in ("Gather", "ResourceGather", "TensorListFromTensor"):
        return [_get_attribute(op, "batch_dims")]
    if op.type == "GatherNd":
        index_length = (_get_shape(tensors["indices"]) or [None])[-1]
        return _ALL_AXES if index_length is None else range(index_length)
    if op.type in ("Pad", "PadV2", "MirrorPad"):
        paddings = get_static_value(tensors["paddings"])
        return _ALL_AXES if paddings is None else np.flatnonzero(np.any(paddings, axis=1)).tolist()
    if op.type == "Slice":
        input_shape, output_shape = _get_shape(op.inputs[0]), _get_shape(op.outputs[0])
        if not output_shape:
            return _ALL_AXES
        return [axis for axis, lengths in enumerate(zip(input_shape, output_shape)) if lengths[0] != lengths[1]]
    if op.type == "StridedSlice":
        return _get_sliced_axes(op, only_reversed=False)
    if any(part in op.type for part in _SPATIAL_OP_PARTS):
        return range(1, len(_get_shape(op.outputs[0])) or 5)
    return ()


def _get_mixed_axes(op: Operation, tensors: Dict[str, Tensor], input_index: int) -> Sequence[int]:
    if op.type in _LAST_AXIS_OPS:
        return [-1]
    if op.type in ("FFT2D", "IFFT2D", "MatrixBandPart"):
        return [-2, -1]
    if op.type in ("ReverseV2", "Roll", "Cumsum", "Cumprod"):
        return _get_axes(tensors["axis"])
    if op.type == "ReverseSequence":
        return [op.get_attr("seq_dim")]
    if op.type == "StridedSlice":
        return _get_sliced_axes(op, only_reversed=True)
    if op.type == "Einsum":
        return _get_separately_summed_axes(op, input_index)
    if op.type.startswith("FusedBatchNorm") and op.get_attr("is_training"):
        rank = len(_get_shape(op.inputs[0])) or 4
        channel_axis = 1 if tf.compat.as_str(op.get_attr("data_format")).startswith("NC") else rank - 1
        return [axis for axis in range(rank) if axis != channel_axis]
    return ()


def _get_sliced_axes(op: Operation, only_reversed: bool) -> Sequence[int]:
    """Return the axes of a StridedSlice's input that it does not copy entirely and in order."""
    shape = _get_shape(op.inputs[0])
    begin, end, strides = (get_static_value(tensor) for tensor in op.inputs[1:])
    if strides is None or not shape:
        return () if only_reversed else _ALL_AXES

    def has_flag(mask_name: str, index: int) -> bool:
        return bool(op.get_attr(mask_name) >> index & 1)

    specs = [index for index in range(len(strides)) if not has_flag("new_axis_mask", index)]
    axes = []
    axis = 0
    for index in specs:
        if has_flag("ellipsis_mask", index):
            axis += len(shape) - len(specs) + 1
            continue
        has_start = has_flag("begin_mask", index) or (begin is not None and begin[index] == 0)
        has_end = has_flag("end_mask", index) or (end is not None and end[index] == shape[axis])
        is_entire_axis = has_start and has_end and strides[index] == 1 and not has_flag("shrink_axis_mask", index)
        if strides[index] < 0 if only_reversed else not is_entire_axis:
            axes.append(axis)
        axis += 1
    return axes


def _get_separately_summed_axes(op: Operation, input_index: int) -> Sequence[int]:
    """With a second batch axis in another operand, the shapes would not show that an Einsum sums over this one."""
    input_labels, output_labels = tf.compat.as_str(op.get_attr("equation")).split("->")
    labels = input_labels.split(",")[input_index]
    before, _, after = labels.partition("...")
    axes_and_labels = [*enumerate(before), *enumerate(after, -len(after))]
    if len(op.inputs) == 1 or not output_labels:
        return ()
    return [axis for axis, label in axes_and_labels if label not in output_labels and input_labels.count(label) == 1]
