"""The pytest plugin behind --strict-skips, which turns an unexpected skip into a failure.

Without it, a test whose optional dependency is missing from CI would never run, unnoticed.
"""

import re

import pytest

# Regular expressions for the skip reasons that are expected on the CI machine.
ALLOWED_SKIP_REASONS = (
    "no CUDA device",
    "ONEDNN_LIBRARY is not set",
    "PRIMKEY_TEST_PRETRAINED",  # downloads
    "oneDNN's .*inputs",  # outside the repository
    "new in Python 3.15",
    "PyTorch has no negative strides",
    "no torch.jit.(trace|script)",
    "PyTorch cannot compile the transform",
)


def reject_unlisted_skip(report):
    """Mark `report` as failed if it is a skip whose reason is not in `ALLOWED_SKIP_REASONS`."""
    if report.skipped and not hasattr(report, "wasxfail"):
        path, line_number, reason = report.longrepr
        if not any(re.search(pattern, reason) for pattern in ALLOWED_SKIP_REASONS):
            report.outcome = "failed"
            report.longrepr = (
                f"{path}:{line_number}: {reason}\n"
                f"--strict-skips accepts only the ALLOWED_SKIP_REASONS of {__file__}"
            )
    return report


# tryfirst makes these the outermost wrappers, which see a report after pytest has marked xfails.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return reject_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return reject_unlisted_skip((yield))
