"""PTX instructions that the device-independent IR has no operator for. Call them in intrinsics."""

from __future__ import annotations

from primkey.primitives.codegen.values import (
    SCALAR_TYPE_BYTES,
    ScalarType,
    Value,
    build_vector,
    get_emitter,
)

from .emitter import MAX_ACCESS_BYTES, PtxEmitter, list_register_types


def emit_ptx(text: str, *operands: Value) -> None:
    """Emit inline PTX that has side effects and no result. `$0`, `$1`... name the `operands`."""
    if isinstance(emitter := get_emitter(), PtxEmitter):
        registers = [operand.handle[0] for operand in operands]
        emitter.builder.emit_ptx(text, [], registers, is_pure=False)


def evaluate_ptx(
    result_type: ScalarType, text: str, *operands: Value, is_pure: bool = False
) -> Value:
    """Emit inline PTX whose result is `$0`. If it `is_pure`, the compiler may move or drop it."""
    handle = None  # type inference emits nothing
    if isinstance(emitter := get_emitter(), PtxEmitter):
        registers = [operand.handle[0] for operand in operands]
        handle = emitter.builder.emit_ptx(text, [result_type], registers, is_pure)
    return Value(result_type, 1, handle)


def read_special_register(name: str) -> Value:
    """Read the special register `name`, such as "tid.x", as an i64."""
    return evaluate_ptx("i32", f"mov.u32 $0, %{name};", is_pure=True).convert("extend", "i64")


def get_shared_base() -> Value:
    """Return the address of dynamic shared memory. A kernel calls this once, in all threads."""
    emitter = get_emitter()
    handle = [emitter.builder.declare_shared_memory()] if isinstance(emitter, PtxEmitter) else None
    # Without the shuffle, ptxas rereads a slow special register at every use of the address.
    text = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return evaluate_ptx("i32", text, Value("i64", 1, handle).to("i32")).convert("extend", "i64")


def sync_block() -> None:
    """Emit `__syncthreads()`."""
    emit_ptx("bar.sync 0;")


def wait_for_grid_dependency(launch_dependents: Value) -> None:
    """Wait for the previous kernel in the stream, under programmatic dependent launch.

    Where `launch_dependents` holds, the next kernel may then start, and waits for this one in turn.
    """
    if isinstance(emitter := get_emitter(), PtxEmitter) and emitter.variant.hopper:
        text = "griddepcontrol.wait; setp.ne.u32 p, $0, 0; @p griddepcontrol.launch_dependents;"
        emit_ptx(f"{{.reg .pred p; {text}}}", launch_dependents.convert("extend", "i32"))


def _emit_shuffle(mode: str, value: Value, operand: Value, clamp: int, *members: Value) -> Value:
    if value.lanes > 1:
        elements = (value.select_lanes([lane]) for lane in range(value.lanes))
        return build_vector(
            [_emit_shuffle(mode, element, operand, clamp, *members) for element in elements]
        )
    controls = f"$2, {clamp}, {'$3' if members else -1}"
    if value.scalar_type == "f64":
        shuffles = "".join(f"shfl.sync.{mode}.b32 {half}, {half}, {controls}; " for half in "lh")
        text = f"{{.reg .b32 l, h; mov.b64 {{l, h}}, $1; {shuffles}mov.b64 $0, {{l, h}};}}"
    else:
        text = f"shfl.sync.{mode}.b32 $0, $1, {controls};"
    return evaluate_ptx(value.scalar_type, text, value, operand.to("i32"), *members)


def shuffle_xor(value: Value, lane_mask: Value, member_mask: Value | None = None) -> Value:
    """Return `value` from the lane whose index differs by `lane_mask`, as `__shfl_xor_sync`.

    The lanes in the i32 `member_mask` must call this, or by default all that have not exited.
    """
    members = () if member_mask is None else (member_mask,)
    return _emit_shuffle("bfly", value, lane_mask, 31, *members)


def shuffle_up(value: Value, delta: Value) -> Value:
    """Return `value` from the lane whose index is lower by `delta`, as `__shfl_up_sync`."""
    return _emit_shuffle("up", value, delta, 0)


def is_true_in_any_lane(condition: Value) -> Value:
    """Return whether `condition` holds in any lane of the warp. All lanes must call this."""
    text = "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}"
    return evaluate_ptx("i32", text, condition.convert("extend", "i32")).not_equals(0)


def store_dsmem(
    address: Value, mbarrier: Value, block_rank: Value, value: Value, count: Value
) -> None:
    """Store `value`, of at most 16 bytes, in distributed shared memory if `count` is positive.

    The destination is block `block_rank` of the cluster, whose `mbarrier` counts the bytes.
    `address` and `mbarrier` are given as addresses in the calling block's shared memory.
    """
    data = ", ".join(f"${4 + lane}" for lane in range(value.lanes))
    suffix = f"b{8 * SCALAR_TYPE_BYTES[value.scalar_type]}"
    if value.lanes > 1:
        suffix = f"v{value.lanes}.{suffix}"
        data = f"{{{data}}}"
    text = (
        "{.reg .pred p; .reg .b32 to, barrier_; setp.gt.s32 p, $3, 0; "
        "@p mapa.shared::cluster.u32 to, $0, $2; @p mapa.shared::cluster.u32 barrier_, $1, $2; "
        "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
        f".{suffix} [to], {data}, [barrier_];}}"
    )
    elements = (value.select_lanes([lane]) for lane in range(value.lanes))
    emit_ptx(text, address, mbarrier, block_rank, count, *elements)


def wait_for_mbarrier(mbarrier: Value, parity: Value) -> None:
    """Wait for the bytes that `mbarrier` expects. `parity` is that of its completed phases."""
    text = "WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra WAIT;"
    emit_ptx(f"{{.reg .pred p; {text}}}", mbarrier, parity)


def divide_by_magic(dividend: Value, magic: Value) -> Value:
    """Return the i32 `dividend // d`, given `magic` = ceil(2**31 / d) and dividend * d < 2**31."""
    text = "mul.hi.u32 $0, $1, $2;"
    return evaluate_ptx("i32", text, dividend + dividend, magic.to("i32"), is_pure=True)


def fast_divmod(dividend: Value, divisor: Value, encoded: Value) -> tuple[Value, Value]:
    """Return divmod of non-negative i32s, given `encoded` = `encode_fast_divmod(divisor)`."""
    quotient = divide_by_magic(dividend, encoded) >> (encoded >> 32).to("i32")
    return quotient, dividend - quotient * divisor


def prefetch_to_l2(address: Value) -> None:
    """Prefetch the line at `address`. The L1 form of this instruction also stops at L2."""
    emit_ptx("prefetch.global.L2 [$0];", address)


def prefetch_to_l1(addresses: list[Value], non_negative: Value) -> None:
    """Load the sectors at `addresses` into the L1 cache, and wait for them.

    ptxas removes loads without a use. These feed a trap that would need the run-time value
    `non_negative` to be negative, which ptxas cannot rule out.
    """
    if addresses:
        loaded = [evaluate_ptx("i32", "ld.global.u8 $0, [$1];", address) for address in addresses]
        text = "{.reg .pred p; setp.lt.s32 p, $0, 0; @p trap;}"
        emit_ptx(text, sum(loaded, non_negative.to("i32")))


def create_l2_policy(should_keep: Value) -> Value:
    """Return an L2 cache policy: evict_normal where `should_keep` holds, else evict_first."""
    text = (
        "{.reg .pred p; .reg .b64 a, b; createpolicy.fractional.L2::evict_normal.b64 a; "
        "createpolicy.fractional.L2::evict_first.b64 b; "
        "setp.ne.u32 p, $1, 0; selp.b64 $0, a, b, p;}"
    )
    return evaluate_ptx("i64", text, should_keep.convert("extend", "i32"), is_pure=True)


def copy_async(
    shared_address: Value,
    global_address: Value,
    byte_count: int,
    l2_policy: Value | None = None,
    count: Value | None = None,
) -> None:
    """Start a cp.async from global to shared memory, if `count` is positive or None.

    Fewer than 4 bytes keep their offset within the aligned 32-bit word.
    """
    if byte_count < 4:
        text = "cp.async.ca.shared.global [$0], [$1], 4, $2;"
        word_address = global_address & -4
        operands = [shared_address, word_address, (global_address.to("i32") & 3) + byte_count]
    elif byte_count == 16 and l2_policy is not None:
        text = "cp.async.cg.shared.global.L2::cache_hint [$0], [$1], 16, $2;"
        # If it can fold an addition into this address, ptxas 13.0 writes an illegal instruction.
        operands = [shared_address & 0x7FFFFFFF, global_address, l2_policy]
    else:
        cache_level = "cg" if byte_count == 16 else "ca"
        text = f"cp.async.{cache_level}.shared.global [$0], [$1], {byte_count};"
        operands = [shared_address, global_address]
    if count is not None:
        text = f"{{.reg .pred p; setp.gt.s32 p, ${len(operands)}, 0; @p {text}}}"
        operands.append(count.to("i32"))
    emit_ptx(text, *operands)


def commit_async_copies() -> None:
    """Close the thread's current cp.async commit group."""
    emit_ptx("cp.async.commit_group;")


def wait_for_async_copies(pending_groups: int) -> None:
    """Wait for all of the thread's cp.async commit groups but the last `pending_groups`."""
    emit_ptx(f"cp.async.wait_group {pending_groups};")


def set_evict_first(predicate: Value) -> None:
    """Where `predicate` holds, mark this intrinsic's non-temporal stores as evict-first in L2."""
    if isinstance(emitter := get_emitter(), PtxEmitter):
        emitter.evict_first_predicate = predicate


def make_opaque(address: Value) -> Value:
    """Return `address` through a move, so that the optimizer cannot rematerialize it in loops."""
    return evaluate_ptx("i64", "mov.b64 $0, $1;", address, is_pure=True)


def _get_register(vector: Value, index: int) -> Value:
    """Return register `index` of `vector`, in which 8-bit and 16-bit lanes are packed."""
    (register_type,) = list_register_types(vector.scalar_type, 1)
    return Value(register_type, 1, [vector.handle[index]])


def depend_on_loads(value: Value, loaded: list[Value], zero: Value) -> Value:
    """Return `value`, as if computed from each of `loaded`, so that their loads precede its uses.

    `zero` is a run-time i32 that is 0, which ptxas cannot know.
    """
    if not isinstance(get_emitter(), PtxEmitter):
        return value
    for vector in loaded:
        is_f64 = vector.scalar_type == "f64"
        for index in range(0, len(vector.handle), MAX_ACCESS_BYTES // (8 if is_f64 else 4)):
            register = _get_register(vector, index)
            zero = zero & (register.to("f32") if is_f64 else register).view("i32")
    first = _get_register(value, 0)
    bits = 8 * SCALAR_TYPE_BYTES[first.scalar_type]
    mask = zero.convert("extend", "i64") if bits == 64 else zero
    first = evaluate_ptx(first.scalar_type, f"xor.b{bits} $0, $1, $2;", first, mask, is_pure=True)
    return Value(value.scalar_type, value.lanes, first.handle + value.handle[1:])


def concatenate_vectors(vectors: list[Value]) -> Value:
    joined = build_vector(vectors)
    return Value(joined.scalar_type, sum(vector.lanes for vector in vectors), joined.handle)
