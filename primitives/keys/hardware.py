"""Compilation targets, device properties, and the tuning parameters of kernels."""

from enum import StrEnum

from primkey.serial import added, named_enum, record

from .errors import INT64_MAX, check_range


@record("primkey.CpuTarget")
class CpuTarget:
    """An LLVM target: its `triple`, CPU `name` and sorted instruction set `features`."""

    triple: str
    name: str
    features: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(sorted(set(self.features))))

    @property
    def vector_bytes(self) -> int:
        """The size in bytes of the SIMD vectors that kernels use."""
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16


@record("primkey.CpuVariant")
class CpuVariant:
    """The compile-time row width, in elements, of the CPU kernel for short rows."""

    row_width: int

    def __post_init__(self) -> None:
        check_range("row_width", self.row_width, 1, 64)


@record("primkey.GpuTarget")
class GpuTarget:
    """An NVIDIA architecture, by its compute `capability`: 90 means sm_90."""

    capability: int

    def __post_init__(self) -> None:
        check_range("capability", self.capability, 10, 999)

    @property
    def name(self) -> str:
        """The name of the architecture for the compiler, such as "sm_90"."""
        return f"sm_{self.capability}"


@record("primkey.GpuVariant")
class GpuVariant:
    """The compile-time parameters of a GPU kernel.

    A reduction group is the set of elements that share one mean and variance.

    Attributes:
        vector: The vector width: the number of contiguous elements that a thread loads at once.
        unroll: The number of vectors per thread. In a strided norm, the channels per iteration.
        staged: The operands that stay in registers or shared memory between the reduction pass
            and the normalization pass.
        aligned: Whether addresses are aligned, so that one instruction loads a vector.
        resident: Whether a whole row or reduction group fits in the registers of its threads.
            In a strided norm, whether each thread sums its channels in one chunk.
        row_threads: The number of threads per reduction group in layer and RMS norm, and else 0.
        hopper: Whether the kernel may use the features of sm_90, such as thread block clusters
            and programmatic dependent launch.
        whole: How many of a thread's `unroll` vectors are in bounds in every thread, and so need
            no predicate.
        buffered: Whether the next row is prefetched into shared memory asynchronously.
        cluster: The number of blocks in the thread block cluster that shares one row.
        lanewise: Whether each element of a vector belongs to a different reduction group, as in
            channels-last batch norm.
        ragged: Whether contiguous segments may start and end between vector boundaries, so that
            the kernel peels a scalar head and tail. A strided norm stages whole samples instead.
        hoisted: The per-channel operands that a thread loads once, before its loops.
        realigned: Whether the `staged` operands may start between vector boundaries, so that the
            kernel loads the aligned words that cover a vector, and shifts them.
    """

    vector: int
    unroll: int
    staged: tuple[str, ...] = ("x",)
    aligned: bool = True
    resident: bool = False
    row_threads: int = 0
    hopper: bool = False
    whole: int = added(0)
    buffered: bool = added(False)
    cluster: int = added(1)
    lanewise: bool = added(False)
    ragged: bool = added(False)
    hoisted: tuple[str, ...] = added(())
    realigned: bool = added(False)

    def __post_init__(self) -> None:
        if self.vector not in (1, 2, 4, 8):
            raise ValueError(f"vector must be 1, 2, 4 or 8, got {self.vector}")
        check_range("unroll", self.unroll, 1, 32)

    @property
    def is_peeled(self) -> bool:
        """Whether the kernel peels a scalar head and tail. Keys store this as `ragged`."""
        return self.ragged

    @property
    def is_register_norm(self) -> bool:
        """Whether this is the register-resident kernel of group, instance and batch norm."""
        return self.resident and not self.row_threads


@named_enum("primkey.GpuSync")
class GpuSync(StrEnum):
    """How the thread blocks that share a reduction group exchange their partial sums."""

    block = "block"  # there is only one
    cluster = "cluster"
    grid = "grid"  # a cooperative launch; never planned, but stored tuning results may name it
    launch = "launch"  # a second launch
    interleaved = "interleaved"  # later blocks of the same launch, which wait on a counter


@record("primkey.GpuConfig")
class GpuConfig:
    """The kernel variant and launch configuration for one problem on a GPU.

    Attributes:
        threads: The number of threads per block.
        channel_block: The tile size of a thread block in channels, or in rows for layer norm.
        spatial_block: The tile size in spatial positions.
        sample_block: The tile size in samples of the batch.
        shared_bytes: The shared memory per block that stages x between the two passes.
        column_block: If not 0, separate blocks reduce the weight gradients of a layer norm, over
            this many columns each.
        atomics: Whether partial gradients are accumulated with atomic additions, whose order is
            not deterministic.
    """

    variant: GpuVariant
    threads: int
    channel_block: int
    spatial_block: int
    sample_block: int = 1
    sync: GpuSync = GpuSync.block
    shared_bytes: int = 0
    column_block: int = added(0)
    atomics: bool = added(False)

    def __post_init__(self) -> None:
        check_range("threads", self.threads, 32, 1024)
        check_range("channel_block", self.channel_block, 1, INT64_MAX)
        check_range("spatial_block", self.spatial_block, 1, INT64_MAX)
        check_range("sample_block", self.sample_block, 1, INT64_MAX)
        check_range("shared_bytes", self.shared_bytes)


@record("primkey.HwParams")
class HwParams:
    """The GPU properties that the cost model uses. Bandwidth is in GB/s (bytes per ns)."""

    name: str
    target: GpuTarget
    sm_count: int
    threads_per_sm: int
    shared_bytes_per_sm: int
    l2_bytes: int
    memory_bandwidth: int
    clock_mhz: int
    max_cluster_size: int = added(8)  # in blocks, from sm_90 on; a partition may allow fewer

    def __post_init__(self) -> None:
        check_range("sm_count", self.sm_count, 1)
        check_range("threads_per_sm", self.threads_per_sm, 32)
        check_range("shared_bytes_per_sm", self.shared_bytes_per_sm, 1)
        check_range("l2_bytes", self.l2_bytes, 1)
        check_range("memory_bandwidth", self.memory_bandwidth, 1)
        check_range("clock_mhz", self.clock_mhz, 1)
        check_range("max_cluster_size", self.max_cluster_size, 1)
