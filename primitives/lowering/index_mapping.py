"""Chooses the axes that each kernel index covers, and computes the resulting `IndexLayout`."""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise
from math import prod
from operator import itemgetter

from primkey.primitives.keys import (
    Access,
    Binary,
    Cast,
    ChainedBinary,
    DataType,
    Eltwise,
    KernelOp,
    NormDesc,
    NormKernel,
    NormKind,
    Operand,
    Pattern,
    PRelu,
    QuantMode,
    Rope,
    Sum,
    TensorDesc,
)

from . import arg_table
from .arg_table import ShapeClass, Stage, get_arg_spec, get_grad_name
from .layout import (
    AFFINE_ARGS,
    FULL_SIZE_ARGS,
    OUTER_INDEX_BITS,
    PER_GROUP_ARGS,
    ArgLayout,
    IndexAxes,
    IndexLayout,
)
from .operand_grads import DX_COEFFICIENT_COUNT, GradReduction, select_grad_reduction
from .rotation import to_rotation

_WEIGHT_ACCESS = {Pattern.layer: Access.contiguous, Pattern.strided: Access.broadcast}


def compute_layout(
    desc: NormDesc,
    arg_descs: arg_table.TensorDescs,
    needs_copy: Collection[str] = (),
    frozen: Collection[str] = (),
) -> IndexLayout:
    """Choose the pattern and the index mapping that copy the fewest elements. x is not empty.

    The arguments in `needs_copy` are copied in any case, so they count as dense. A backward kernel
    computes no gradient for the parameters in `frozen`.
    """
    dims = desc.src.dims
    arg_descs = arg_descs | {
        arg_name: arg_table.make_dense_like(arg_descs[arg_name], arg_descs[arg_name].dtype)
        for arg_name in needs_copy
    }
    pattern, mappings = _list_index_mappings(desc, arg_descs["x"])
    has_outer_index = pattern is Pattern.layer and _may_need_outer_index(desc, arg_descs)
    axes, outer_rank, arg_layouts = _select_mapping(
        desc, arg_descs, pattern, mappings, has_outer_index
    )
    parameters = {} if desc.is_forward else arg_table.get_differentiable_descs(desc, frozen)
    if pattern is Pattern.layer and not outer_rank and _should_swap_i_j(desc, parameters, axes):
        axes = IndexAxes(axes.j, axes.i, axes.k)
        arg_layouts = _compute_arg_layouts(desc, arg_descs, pattern, axes, outer_rank)
    i_size, j_size, k_size = (prod(dims[axis] for axis in index_axes) for index_axes in axes)
    has_f64 = any(
        arg_layouts[arg_name].tensor.dtype is DataType.f64
        for arg_name in FULL_SIZE_ARGS.intersection(arg_layouts)
    )
    compute_dtype = DataType.f64 if has_f64 else DataType.f32
    reductions = _add_grad_layouts(desc, parameters, arg_layouts, pattern, axes, compute_dtype)
    pass_operands = {name: parameters[name] for name in reductions[GradReduction.PASS]}
    coefficient_sums = _add_coefficient_layouts(
        desc, pass_operands, arg_layouts, pattern, axes, compute_dtype
    )
    scaling = arg_table.get_quant_mode(desc)
    kernel = NormKernel(
        pattern,
        backward=not desc.is_forward,
        centered=desc.kind is not NormKind.rms,
        given_stats=desc.stats is not None,
        arithmetic=compute_dtype,
        operands=tuple(
            Operand(arg_name, layout.tensor.dtype, layout.access)
            for arg_name, layout in arg_layouts.items()
        ),
        post_ops=tuple(_to_kernel_op(desc, op) for op in desc.attrs.post_ops),
        scaling=scaling,
        summed=reductions[GradReduction.WEIGHT],
        group_summed=reductions[GradReduction.GROUP] + coefficient_sums,
        pre_ops=tuple(_to_kernel_op(desc, op) for op in desc.pre_ops),
        weight_offset=desc.weight_offset,
        clamp_eps=desc.clamp_eps,
        scale_block_size=arg_table.get_scale_block_size(desc) * (scaling is QuantMode.dynamic_fp),
        has_outer_index=has_outer_index,
    )
    outer_axes = axes.i[:outer_rank]
    outer_divisor = prod(dims[axis] for axis in axes.i[outer_rank:]) if outer_rank else 1
    return IndexLayout(
        kernel,
        arg_layouts,
        batch_size=i_size,
        channel_count=k_size if pattern is Pattern.columns else j_size,
        spatial_size=j_size if pattern is Pattern.columns else k_size,
        channels_per_group=dims[1] // desc.groups if desc.groups else 1,
        reduces_batch=desc.kind is NormKind.batch,
        deterministic=desc.attrs.deterministic,
        scale_block_stride=_get_scale_block_stride(kernel, arg_layouts, axes),
        outer_strides=tuple(
            _compute_outer_stride(arg_name, layout, outer_axes, outer_divisor)
            for arg_name, layout in arg_layouts.items()
            if has_outer_index
        ),
        outer_divisor=outer_divisor,
        axes=axes,
        pass_operands=pass_operands,
    )


def _may_need_outer_index(desc: NormDesc, arg_descs: arg_table.TensorDescs) -> bool:
    """Return whether an operand varies along some of three or more leading axes.

    Which ones plays no part, so that one kernel serves a batch of one and larger ones.
    """
    shape_classes = {arg_name: get_arg_spec(arg_name).shape_class for arg_name in arg_descs}
    return desc.axis > 2 and any(
        shape_class is ShapeClass.ROTARY
        or (shape_class is ShapeClass.BROADCAST and any(arg_descs[name].strides[: desc.axis]))
        for name, shape_class in shape_classes.items()
    )


def _select_mapping(
    desc: NormDesc,
    arg_descs: arg_table.TensorDescs,
    pattern: Pattern,
    mappings: list[IndexAxes],
    has_outer_index: bool,
) -> tuple[IndexAxes, int, dict[str, ArgLayout]]:
    """Return the first mapping that copies the least, its outer index's axis count, and layouts."""
    options = [(axes, 0) for axes in mappings]
    if has_outer_index:
        options += [(axes, rank) for axes in mappings for rank in range(1, len(axes.i))]
    candidates = []
    for axes, outer_rank in options:
        if outer_rank and prod(desc.src.dims[axis] for axis in axes.i) >> OUTER_INDEX_BITS:
            continue
        arg_layouts = _compute_arg_layouts(desc, arg_descs, pattern, axes, outer_rank)
        if not (copy_cost := _count_copied_elements(arg_layouts, arg_descs)):
            return axes, outer_rank, arg_layouts
        candidates.append((copy_cost, (axes, outer_rank, arg_layouts)))
    return min(candidates, key=itemgetter(0))[1]


def _should_swap_i_j(desc: NormDesc, parameters: arg_table.TensorDescs, axes: IndexAxes) -> bool:
    """Return whether a layer norm sums more gradients if its samples are the inner leading axes.

    An example is the gradient of a (1, S, D) position embedding, which has one vector per sample
    if i is S.
    """
    operands = [tensor for name, tensor in parameters.items() if name not in AFFINE_ARGS]
    pass_count, swapped_count = (
        sum(
            select_grad_reduction(operand, desc.src.dims, Pattern.layer, mapping)[0]
            is GradReduction.PASS
            for operand in operands
        )
        for mapping in (axes, IndexAxes(axes.j, axes.i, axes.k))
    )
    return swapped_count < pass_count


def _compute_outer_stride(
    arg_name: str, layout: ArgLayout, outer_axes: list[int], outer_divisor: int
) -> int:
    tensor, access, (i_stride, _) = layout
    has_axes_of_x = arg_name not in PER_GROUP_ARGS and arg_name not in AFFINE_ARGS
    if not (outer_axes and has_axes_of_x) or access in (Access.indexed, Access.number):
        return 0
    return tensor.strides[outer_axes[-1]] * (tensor.dtype.bits // 8) - i_stride * outer_divisor


def _count_copied_elements(
    arg_layouts: dict[str, ArgLayout], arg_descs: arg_table.TensorDescs
) -> int:
    return sum(
        tensor.size
        for arg_name, (tensor, access, _) in arg_layouts.items()
        if access is not Access.indexed and tensor.strides != arg_descs[arg_name].strides
    )


def _to_kernel_op(desc: NormDesc, op: object) -> KernelOp:
    """Return `op` without the shapes and dtypes of its operands."""
    if isinstance(op, Eltwise | Sum | Cast):
        return op
    if isinstance(op, Rope):
        return to_rotation(desc, op)
    if isinstance(op, Binary):
        return ChainedBinary(op.alg, op.operand_ops) if op.operand_ops else op.alg
    return PRelu(0)


def _list_index_mappings(desc: NormDesc, x: TensorDesc) -> tuple[Pattern, list[IndexAxes]]:
    """Return the pattern for `x`, and its possible index mappings in order of preference."""
    order = [axis for axis in arg_table.get_memory_order(x) if x.dims[axis] != 1]
    if desc.kind in (NormKind.layer, NormKind.rms):
        leading = [axis for axis in order if axis not in desc.normalized_axes]
        normalized = sorted(axis for axis in order if axis in desc.normalized_axes)
        outer_count = max(map(order.index, normalized), default=len(order)) + 1 - len(normalized)
        if desc.end_axis is not None and outer_count < len(leading):
            return Pattern.strided, [
                IndexAxes(leading[:split], normalized, leading[split:])
                for split in range(outer_count, len(leading))
            ]
        return Pattern.layer, [
            IndexAxes(leading[:split], leading[split:], normalized)
            for split in range(max(1, len(leading)))
        ]
    batch = [axis for axis in order if axis == 0]
    channel = [axis for axis in order if axis == 1]
    spatial = [axis for axis in order if axis > 1]
    if not channel or (spatial and order.index(1) < order.index(spatial[-1])):
        return Pattern.rows, [IndexAxes(batch, channel, spatial)]
    merged = [IndexAxes([], batch + spatial, channel)] if desc.kind is NormKind.batch else []
    return Pattern.columns, [*merged, IndexAxes(batch, spatial, channel)]


def _compute_arg_layouts(
    desc: NormDesc,
    arg_descs: arg_table.TensorDescs,
    pattern: Pattern,
    axes: IndexAxes,
    outer_rank: int,
) -> dict[str, ArgLayout]:
    arg_layouts = {}
    for arg_name in sorted(arg_descs):
        tensor = arg_descs[arg_name]
        shape_class = get_arg_spec(arg_name).shape_class
        if tensor.is_host_scalar:
            layout = ArgLayout(arg_table.SCALAR_DESC, Access.number)
        elif shape_class is ShapeClass.WEIGHT:
            layout = ArgLayout(tensor, _WEIGHT_ACCESS.get(pattern, Access.indexed))
        elif shape_class is ShapeClass.COUNTER:
            layout = ArgLayout(tensor, Access.indexed)
        elif arg_name == "scale" and pattern is Pattern.layer:
            layout = _compute_scale_layout(desc, tensor, axes)
        elif shape_class is ShapeClass.PER_GROUP:
            is_row_norm = pattern in (Pattern.layer, Pattern.strided)
            order = _get_group_order(desc, axes, tensor.rank) if is_row_norm else None
            dense_desc = arg_table.make_dense_desc(tensor.dims, tensor.dtype, order)
            layout = ArgLayout(dense_desc, Access.indexed)
        elif shape_class is ShapeClass.ROTARY:
            layout = _compute_table_layout(desc, arg_name, tensor, axes, outer_rank)
        else:
            is_full_size = shape_class is ShapeClass.FULL
            layout = _compute_strided_layout(tensor, desc.src.dims, axes, is_full_size, outer_rank)
        arg_layouts[arg_name] = layout
    return arg_layouts


def _get_group_order(desc: NormDesc, axes: IndexAxes, rank: int) -> list[int]:
    """Return the order in which a layer or RMS norm kernel stores one value per reduction group."""
    group_axes = desc.variable_axes  # those of x that the statistics have
    indexed_axes = axes.i + axes.j + axes.k
    return _complete_order([group_axes.index(a) for a in indexed_axes if a in group_axes], rank)


def _complete_order(order: list[int], rank: int) -> list[int]:
    """Return `order`, followed by the axes below `rank` that it lacks."""
    return order + [axis for axis in range(rank) if axis not in order]


def _find_merged_stride(tensor: TensorDesc, dims: tuple[int, ...], axes: list[int]) -> int | None:
    """Return the stride of one index over all of `axes`, or None if they cannot be merged."""
    for outer, inner in pairwise(axes):
        if tensor.strides[outer] != tensor.strides[inner] * dims[inner]:
            return None
    return tensor.strides[axes[-1]] if axes else 0


def _compute_table_layout(
    desc: NormDesc, arg_name: str, table: TensorDesc, axes: IndexAxes, outer_rank: int
) -> ArgLayout:
    """Return the layout of the cosines or sines `table`, as `Access.rotary` describes it."""
    op = desc.attrs.post_ops.ops[get_arg_spec(arg_name).op_index or 0]
    assert isinstance(op, Rope)
    if not to_rotation(desc, op).has_table_per_head:
        axes = axes._replace(k=axes.k[-1:])
    dims = (*desc.src.dims[:-1], op.width)
    layout = _compute_strided_layout(table, dims, axes, is_full_size=True, outer_rank=outer_rank)
    return layout._replace(access=Access.rotary)


def _compute_strided_layout(
    tensor: TensorDesc,
    dims: tuple[int, ...],
    axes: IndexAxes,
    is_full_size: bool,
    outer_rank: int = 0,
) -> ArgLayout:
    """Return the layout of `tensor`, or of a dense copy if the kernel cannot use its strides.

    The outer index covers the first `outer_rank` axes of i.
    """
    index_axes = axes.i[:outer_rank], axes.i[outer_rank:], axes.j, axes.k
    outer_stride, i_stride, j_stride, k_stride = (
        _find_merged_stride(tensor, dims, merged) for merged in index_axes
    )
    if is_full_size and not axes.k:
        k_stride = 1
    has_k_stride = k_stride in ((1,) if is_full_size else (0, 1))
    if outer_stride is None or i_stride is None or j_stride is None or not has_k_stride:
        copy_desc = _make_copy_desc(tensor, dims, axes)
        return _compute_strided_layout(copy_desc, dims, axes, is_full_size)
    item_bytes = tensor.dtype.bits // 8
    access = Access.contiguous if k_stride else Access.broadcast
    return ArgLayout(tensor, access, (i_stride * item_bytes, j_stride * item_bytes))


def _compute_scale_layout(desc: NormDesc, scale: TensorDesc, axes: IndexAxes) -> ArgLayout:
    """Return the layout of a computed `scale`, or of a dense one if its axes cannot be merged.

    Its strides along i and j locate the first scale of a row. Block scales may have any stride
    within the row.
    """
    if scale.rank == desc.src.rank:
        index_axes = [axes.i, axes.j, _list_block_axes(scale, axes)]
    else:  # a per-row scale lacks the normalized axes
        index_axes = [[*map(desc.variable_axes.index, each)] for each in (axes.i, axes.j, [])]
    i_stride, j_stride, block_stride = (
        _find_merged_stride(scale, scale.dims, each) for each in index_axes
    )
    if i_stride is None or j_stride is None or block_stride is None:
        order = _complete_order([axis for each in index_axes for axis in each], scale.rank)
        dense_scale = arg_table.make_dense_desc(scale.dims, scale.dtype, order)
        return _compute_scale_layout(desc, dense_scale, axes)
    item_bytes = scale.dtype.bits // 8
    return ArgLayout(scale, Access.broadcast, (i_stride * item_bytes, j_stride * item_bytes))


def _list_block_axes(scale: TensorDesc, axes: IndexAxes) -> list[int]:
    """Return the axes along which the block scales of one row vary, outermost first."""
    return [axis for axis in axes.k if scale.dims[axis] != 1]


def _get_scale_block_stride(
    kernel: NormKernel, arg_layouts: dict[str, ArgLayout], axes: IndexAxes
) -> int:
    if not kernel.columns_per_scale:
        return 0
    scale = arg_layouts["scale"].tensor
    stride = _find_merged_stride(scale, scale.dims, _list_block_axes(scale, axes))
    assert stride is not None
    return stride * (scale.dtype.bits // 8)


def _make_copy_desc(tensor: TensorDesc, dims: tuple[int, ...], axes: IndexAxes) -> TensorDesc:
    """Return a dense descriptor, expanded along every index in which `tensor` varies."""
    expanded_axes = [
        axis
        for index_axes in axes
        if any(tensor.dims[axis] != 1 for axis in index_axes)
        for axis in index_axes
    ]
    shape = [size if axis in expanded_axes else tensor.dims[axis] for axis, size in enumerate(dims)]
    other_axes = [axis for axis in range(len(dims)) if axis not in expanded_axes]
    return arg_table.make_dense_desc(shape, tensor.dtype, other_axes + expanded_axes)


def _add_grad_layouts(
    desc: NormDesc,
    parameters: arg_table.TensorDescs,
    arg_layouts: dict[str, ArgLayout],
    pattern: Pattern,
    axes: IndexAxes,
    compute_dtype: DataType,
) -> dict[GradReduction, tuple[str, ...]]:
    """Add the gradients of `parameters` to `arg_layouts`. Return the names for each reduction.

    They are in the order weight, bias, post-op operands, pre-op operands. A gradient that the host
    must reduce further has `compute_dtype`.
    """
    dims = desc.src.dims
    names = dict.fromkeys(GradReduction, tuple[str, ...]())
    for arg_name in sorted(parameters, key=lambda name: get_arg_spec(name).stage is Stage.PRE_OP):
        grad_name = get_grad_name(arg_name)
        if arg_name in AFFINE_ARGS:
            names[GradReduction.WEIGHT] += (arg_name,)
            arg_layouts[grad_name] = ArgLayout(arg_layouts[arg_name].tensor, Access.indexed)
            continue
        operand = parameters[arg_name]
        reduction, grad_axes = select_grad_reduction(operand, dims, pattern, axes)
        names[reduction] += (arg_name,)
        if reduction is not GradReduction.PASS:
            shape = _select_dims(dims, grad_axes)
            dtype = operand.dtype if shape == operand.dims else compute_dtype
            arg_layouts[grad_name] = _compute_grad_layout(
                dims, dtype, reduction, grad_axes, pattern, axes
            )
    return names


def _select_dims(dims: tuple[int, ...], kept_axes: list[int]) -> tuple[int, ...]:
    return tuple(size if axis in kept_axes else 1 for axis, size in enumerate(dims))


def _compute_grad_layout(
    dims: tuple[int, ...],
    dtype: DataType,
    reduction: GradReduction,
    grad_axes: list[int],
    pattern: Pattern,
    axes: IndexAxes,
) -> ArgLayout:
    """Return the layout of a dense gradient that has the `grad_axes` of x, in that order."""
    order = _complete_order(grad_axes, len(dims))
    grad_desc = arg_table.make_dense_desc(_select_dims(dims, grad_axes), dtype, order)
    if reduction is GradReduction.WEIGHT:
        sample_bytes = (_find_merged_stride(grad_desc, dims, axes.i) or 0) * (dtype.bits // 8)
        return ArgLayout(grad_desc, Access.indexed, (sample_bytes, 0))
    if reduction is GradReduction.GROUP and pattern is Pattern.strided:
        return ArgLayout(grad_desc, Access.indexed)  # as the statistics are
    return _compute_strided_layout(grad_desc, dims, axes, reduction is GradReduction.NONE)


def _add_coefficient_layouts(
    desc: NormDesc,
    pass_operands: arg_table.TensorDescs,
    arg_layouts: dict[str, ArgLayout],
    pattern: Pattern,
    axes: IndexAxes,
    compute_dtype: DataType,
) -> tuple[str, ...]:
    """Add the outputs that the operand pass reads. Return the names that join `group_summed`."""
    dims = desc.src.dims
    if pass_operands and pattern in (Pattern.rows, Pattern.columns):
        sample_count = 1 if desc.kind is NormKind.batch else dims[0]
        shape = sample_count, DX_COEFFICIENT_COUNT, dims[1]
        table = arg_table.make_dense_desc(shape, compute_dtype)
        arg_layouts["dx_coefficients"] = ArgLayout(table, Access.indexed)
        return ()
    # Only the gradient of a pre-op's operand flows through the statistics.
    if desc.stats or all(get_arg_spec(name).stage is Stage.POST_OP for name in pass_operands):
        return ()
    arg_names = ("xhat_scale",) if desc.kind is NormKind.rms else ("xhat_shift", "xhat_scale")
    group_axes = axes.i + (axes.k if pattern is Pattern.strided else axes.j)
    for arg_name in arg_names:
        arg_layouts[get_grad_name(arg_name)] = _compute_grad_layout(
            dims, compute_dtype, GradReduction.GROUP, group_axes, pattern, axes
        )
    return arg_names
