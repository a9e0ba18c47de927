"""A work-stealing scheduler that runs a kernel's tasks on several threads, without the GIL.

A launch is a sequence of *stages*: one phase of one wave of work items, or all work items whole.
Each thread owns a range of a stage's tasks, so that repeated calls find their data in the same
core's cache, and steals from other threads when its range is done. A stage ends when its tasks are
done, with no barrier, so a slow or absent thread delays only the tasks that it has claimed.
"""

from __future__ import annotations

from collections.abc import Callable

from primkey.primitives.cpu.codegen import float_control
from primkey.primitives.cpu.codegen.frontend import Int64, device_function, make_struct_loader
from primkey.primitives.cpu.codegen.system_intrinsics import (
    atomic_add,
    atomic_compare_exchange,
    atomic_load,
    atomic_store,
    call_address,
    call_address_i32,
    declare_external,
    make_integer_intrinsic,
    pause_spin,
)
from primkey.primitives.cpu.params import (
    LAUNCH_HEADER_BYTES,
    PHASE_APPLY,
    PHASE_FINALIZE,
    POOL_CONDITION,
    POOL_IN_USE,
    POOL_JOB,
    POOL_MUTEX,
    POOL_SLEEPER_COUNT,
    POOL_STATE,
    POOL_WORKER_COUNT,
    LaunchHeader,
)

# In the pool's state word, the high half is the job's generation, bit 31 is set while workers may
# join the job, and the low bits count the workers inside it.
GENERATION_INCREMENT = 1 << 32
JOB_OPEN = 1 << 31
# A job's memory holds the address of its `LaunchHeader`, the count of finished tasks and one claim
# counter per thread, each padded against false sharing; then the workspace and the scratch memory.
COUNTER_PITCH = 128
JOB_FINISHED_COUNT = COUNTER_PITCH
JOB_CLAIM_COUNTERS = 2 * COUNTER_PITCH
ALL_PHASES = -1  # the phase of a stage whose tasks are whole work items
MAX_SPINS = 3000  # about 50 µs


def build_scheduler() -> dict[str, Callable[..., Int64]]:
    """Return the function that runs a launch, and the workers' entry points, by symbol."""
    malloc = declare_external("malloc")
    free = declare_external("free")
    sched_yield = declare_external("sched_yield")
    mutex_lock = declare_external("pthread_mutex_lock")
    mutex_unlock = declare_external("pthread_mutex_unlock")
    cond_wait = declare_external("pthread_cond_wait")
    cond_broadcast = declare_external("pthread_cond_broadcast")
    reset_float_control = make_integer_intrinsic(float_control.emit_reset)
    restore_float_control = make_integer_intrinsic(float_control.emit_restore)
    load_header = make_struct_loader(LaunchHeader)

    @device_function
    def back_off(spin_count: Int64) -> Int64:
        if spin_count < MAX_SPINS:
            pause_spin()
        else:
            sched_yield(0)
        return spin_count + 1

    @device_function
    def run_task(job: Int64, worker: Int64, phase: Int64, wave_start: Int64, index: Int64) -> None:
        """Run work item `index`, or task `index` of the wave from work item `wave_start` on."""
        kernel, team, schedule = load_header(atomic_load(job))
        arguments = atomic_load(job) + LAUNCH_HEADER_BYTES
        workspace = job + JOB_CLAIM_COUNTERS + team.thread_count * COUNTER_PITCH
        scratch_base = workspace + schedule.workspace_bytes
        task_counts = (
            schedule.prepare_tasks,
            schedule.reduce_tasks,
            schedule.combine_tasks,
            schedule.apply_tasks,
            schedule.finalize_tasks,
        )
        if phase == ALL_PHASES:
            scratch = scratch_base + worker * schedule.scratch_bytes
            for item_phase in range(PHASE_FINALIZE):
                if task_counts[item_phase]:
                    task_end = task_counts[item_phase]
                    call_address(
                        kernel, arguments, item_phase, index, 0, task_end, scratch, workspace
                    )
        else:
            wave_index = index // task_counts[phase]
            task = index - wave_index * task_counts[phase]
            scratch = scratch_base + wave_index * schedule.scratch_bytes
            work_item = wave_start + wave_index
            call_address(kernel, arguments, phase, work_item, task, task + 1, scratch, workspace)

    @device_function
    def run_stage(
        job: Int64,
        worker: Int64,
        thread_count: Int64,
        prior_count: Int64,
        phase: Int64,
        wave_start: Int64,
        task_count: Int64,
    ) -> None:
        """Wait for `prior_count` earlier tasks, then run tasks. Claim counters are never reset."""
        spin_count = 0
        while atomic_load(job + JOB_FINISHED_COUNT) < prior_count:
            spin_count = back_off(spin_count)
        finished_count = 0
        for owner_offset in range(thread_count):
            owner = (worker + owner_offset) % thread_count
            start = task_count * owner // thread_count
            end = task_count * (owner + 1) // thread_count
            counter = job + JOB_CLAIM_COUNTERS + owner * COUNTER_PITCH
            while True:
                claimed = atomic_load(counter)
                claim_start = claimed - prior_count if claimed > prior_count else start
                if claim_start >= end:
                    break
                claim_end = end if thread_count == 1 else claim_start + 1 + (end - claim_start) // 3
                if atomic_compare_exchange(counter, claimed, prior_count + claim_end) == claimed:
                    for index in range(claim_start, claim_end):
                        # The apply phase runs in reverse, to start with data that is still cached.
                        task = start + end - 1 - index if phase == PHASE_APPLY else index
                        run_task(job, worker, phase, wave_start, task)
                    finished_count += claim_end - claim_start
            if finished_count and owner_offset == 0:
                atomic_add(job + JOB_FINISHED_COUNT, finished_count)
                finished_count = 0
            if atomic_load(job + JOB_FINISHED_COUNT) + finished_count >= prior_count + task_count:
                break
        if finished_count:
            atomic_add(job + JOB_FINISHED_COUNT, finished_count)

    @device_function
    def run_job(job: Int64, worker: Int64) -> None:
        previous_float_control = reset_float_control()
        _, team, schedule = load_header(atomic_load(job))
        item_count = schedule.work_item_count
        wave_size = schedule.wave_size
        task_counts = (
            schedule.prepare_tasks,
            schedule.reduce_tasks,
            schedule.combine_tasks,
            schedule.apply_tasks,
        )
        prior_count = wave_start = next_phase = 0
        while wave_start <= item_count:
            if wave_start == item_count:
                phase, task_count, finished_items = PHASE_FINALIZE, schedule.finalize_tasks, 1
            elif not wave_size:
                phase, task_count, finished_items = ALL_PHASES, item_count, item_count
            else:
                is_full_wave = wave_start + wave_size < item_count
                wave_items = wave_size if is_full_wave else item_count - wave_start
                phase, task_count = next_phase, wave_items * task_counts[next_phase]
                finished_items = wave_items if next_phase == PHASE_APPLY else 0
                next_phase = (next_phase + 1) % PHASE_FINALIZE
            if task_count:
                run_stage(
                    job, worker, team.thread_count, prior_count, phase, wave_start, task_count
                )
            prior_count += task_count
            wave_start += finished_items
        restore_float_control(previous_float_control)

    def run_launch(header: Int64) -> Int64:
        """Run the `LaunchHeader` at address `header`. Return 1 if out of memory, else 0."""
        _, team, schedule = load_header(header)
        pool = team.pool
        buffer_bytes = schedule.workspace_bytes + schedule.scratch_bytes * (
            schedule.wave_size if schedule.wave_size else team.thread_count
        )
        memory = malloc(
            COUNTER_PITCH + JOB_CLAIM_COUNTERS + team.thread_count * COUNTER_PITCH + buffer_bytes
        )
        if not memory:
            return 1
        job = (memory + COUNTER_PITCH - 1) & -COUNTER_PITCH
        atomic_store(job, header)
        for counter_index in range(1, 2 + team.thread_count):
            atomic_store(job + counter_index * COUNTER_PITCH, 0)
        if team.gomp_parallel:
            call_address(team.gomp_parallel, team.openmp_worker, job, team.thread_count, 0)
        else:
            # If another caller owns the pool, this thread runs every task.
            owns_pool = pool != 0 and atomic_compare_exchange(pool + POOL_IN_USE, 0, 1) == 0
            if owns_pool:
                atomic_store(pool + POOL_JOB, job)
                atomic_add(pool + POOL_STATE, GENERATION_INCREMENT + JOB_OPEN)
                if atomic_load(pool + POOL_SLEEPER_COUNT):
                    mutex_lock(pool + POOL_MUTEX)
                    mutex_unlock(pool + POOL_MUTEX)
                    cond_broadcast(pool + POOL_CONDITION)
            run_job(job, 0)
            if owns_pool:
                atomic_add(pool + POOL_STATE, -JOB_OPEN)
                spin_count = 0
                while atomic_load(pool + POOL_STATE) & (JOB_OPEN - 1):
                    spin_count = back_off(spin_count)
                atomic_store(pool + POOL_IN_USE, 0)
        free(memory)
        return 0

    def run_openmp_worker(job: Int64) -> Int64:
        run_job(job, call_address_i32(load_header(atomic_load(job)).team.omp_get_thread_num))
        return 0

    def run_pool_worker(pool: Int64) -> Int64:
        worker = atomic_add(pool + POOL_WORKER_COUNT, 1) + 1
        generation = spin_count = 0
        while worker:  # forever: worker 0 is the caller
            if atomic_load(pool + POOL_STATE) >> 32 != generation:
                state = atomic_add(pool + POOL_STATE, 1)
                generation = state >> 32
                if state & JOB_OPEN and worker < (
                    load_header(atomic_load(atomic_load(pool + POOL_JOB))).team.thread_count
                ):
                    run_job(atomic_load(pool + POOL_JOB), worker)
                    spin_count = 0
                atomic_add(pool + POOL_STATE, -1)
            elif spin_count < MAX_SPINS:
                spin_count = back_off(spin_count)
            else:
                mutex_lock(pool + POOL_MUTEX)
                atomic_add(pool + POOL_SLEEPER_COUNT, 1)
                while atomic_load(pool + POOL_STATE) >> 32 == generation:
                    cond_wait(pool + POOL_CONDITION, pool + POOL_MUTEX)
                atomic_add(pool + POOL_SLEEPER_COUNT, -1)
                mutex_unlock(pool + POOL_MUTEX)
                spin_count = 0
        return 0

    return {
        "run_launch": run_launch,
        "run_openmp_worker": run_openmp_worker,
        "run_pool_worker": run_pool_worker,
    }
