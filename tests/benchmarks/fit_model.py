"""Fits the GPU cost model's constants to the times that sweep_gpu.py measured. It needs no GPU.

    python tests/benchmarks/fit_model.py            fit; copy the constants into `CostConstants`
    python tests/benchmarks/fit_model.py --judge    evaluate the current constants

Half of the shapes are held out of the fit. A case's regret is how much slower the candidate with
the lowest estimate is than the fastest candidate.
"""

import argparse
import zlib
from types import SimpleNamespace

import numpy as np
from harness.sweeps import SWEEP_PATH, build_norm_desc, read_sweeps
from scipy.optimize import least_squares

from primkey.primitives.gpu.planning import cost_model
from primkey.primitives.gpu.planning.family_planners import count_workload
from primkey.primitives.gpu.planning.workload import Workload
from primkey.primitives.gpu.tuning import autotuner

SOFTMIN_EXPONENT, REGRET_WEIGHT = 40, 3
PRIOR_WEIGHT = 0.3  # keeps constants that the sweeps barely constrain near their current values


class Measurements:
    """The launches and times of every timed candidate in `sweeps`, as flat arrays."""

    def __init__(self, sweeps):
        launches, candidate_indices, times, self.problems, self.names = [], [], [], [], []
        for hw, case, times_us in sweeps:
            layout = autotuner.compute_problem_layout(build_norm_desc(case))
            plans = [plan for plan in autotuner.rank_plans(layout, hw) if plan.config in times_us]
            if len(plans) < 2:
                continue
            self.problems.append(slice(len(times), len(times) + len(plans)))
            self.names.append(f"{case}, on {hw.name}")
            for plan in plans:
                for launch in plan.launches:
                    launches.append(
                        (*count_workload(plan, launch, hw), hw.memory_bandwidth, hw.clock_mhz)
                    )
                    candidate_indices.append(len(times))
                times.append(times_us[plan.config])
        *columns, bandwidth, clock = np.array(launches, float).T
        self.work = Workload(*columns)
        self.hw = SimpleNamespace(memory_bandwidth=bandwidth, clock_mhz=clock)
        self.candidate_indices, self.times = np.array(candidate_indices), np.array(times)
        self.starts = [problem.start for problem in self.problems]
        self.problem_indices = np.searchsorted(self.starts, np.arange(len(times)), "right") - 1
        self.regrets = (
            self.times / np.minimum.reduceat(self.times, self.starts)[self.problem_indices] - 1
        )
        # Only candidates near the best matter to the choice.
        self.weights = np.concatenate([self._compute_weights(self.times[p]) for p in self.problems])

    @staticmethod
    def _compute_weights(times):
        closeness = (times.min() / times) ** 3
        return closeness / closeness.sum() ** 0.5

    def estimate_times(self, constants):
        return np.bincount(
            self.candidate_indices, cost_model.estimate_launch_time(self.work, self.hw, constants)
        )

    def compute_residuals(self, log_constants):
        """Return the weighted log errors of the estimates, then each problem's smoothed regret."""
        estimates = self.estimate_times(cost_model.CostConstants(*np.exp(log_constants)))
        errors = np.log(estimates / self.times)
        # A problem's mean error does not change which candidate is chosen, so it counts half.
        errors -= 0.5 * self._compute_problem_means(errors, self.weights)[self.problem_indices]
        # A softmin over the estimates makes the regret differentiable.
        probabilities = (
            np.minimum.reduceat(estimates, self.starts)[self.problem_indices] / estimates
        ) ** SOFTMIN_EXPONENT
        return np.append(
            errors * self.weights,
            REGRET_WEIGHT * self._compute_problem_means(self.regrets, probabilities),
        )

    def _compute_problem_means(self, values, weights):
        return np.bincount(self.problem_indices, values * weights) / np.bincount(
            self.problem_indices, weights
        )

    def print_report(self, title, constants):
        estimates = self.estimate_times(constants)
        chosen = np.array([p.start + estimates[p].argmin() for p in self.problems])
        regrets = self.times[chosen] / [self.times[p].min() for p in self.problems]
        mean_regret = np.exp(np.log(regrets).mean()) - 1
        error = np.median(np.abs(estimates[chosen] / self.times[chosen] - 1))
        print(
            f"{title}: {len(regrets)} problems; regret {mean_regret:.1%}"
            f" (geometric mean) and estimation error {error:.0%} (median). Worst:"
        )
        for index in regrets.argsort()[::-1][:5]:
            print(f"  {regrets[index] - 1:.1%}  {self.names[index]}")


def is_held_out(sweep):
    shape = "x".join(map(str, sweep.case.shape))
    return zlib.crc32(shape.encode()) % 2


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweeps", nargs="*", default=[SWEEP_PATH], help="default: the stored sweep")
    parser.add_argument("--judge", action="store_true", help="evaluate the current constants")
    parser.add_argument("--only", default="", metavar="PREFIX", help="of the constants to fit")
    arguments = parser.parse_args()
    sweeps = [sweep for path in arguments.sweeps for sweep in read_sweeps(path)]
    held_out = Measurements(filter(is_held_out, sweeps))
    constants = cost_model.CostConstants()
    if arguments.judge:
        Measurements(sweeps).print_report("all", constants)
        held_out.print_report("held out", constants)
        return
    training = Measurements(sweep for sweep in sweeps if not is_held_out(sweep))
    start = np.log(constants)
    is_free = np.array([name.startswith(arguments.only) for name in constants._fields])

    def insert_free(free_values):
        log_constants = start.copy()
        log_constants[is_free] = free_values
        return log_constants

    def compute_residuals(free_values):
        prior = PRIOR_WEIGHT * (free_values - start[is_free])
        return np.append(training.compute_residuals(insert_free(free_values)), prior)

    solution = least_squares(compute_residuals, start[is_free], max_nfev=15)
    constants = cost_model.CostConstants(*np.exp(insert_free(solution.x)))
    for name, value in constants._asdict().items():
        print(f"    {name}: float = {value:.3g}")
    training.print_report("fitted", constants)
    held_out.print_report("held out", constants)


if __name__ == "__main__":
    main()
