"""What the tests on the null GPU share."""

import functools

from tests.support import harness

# Inductor still writes its kernels, and they give the numbers. The tests without it also have Triton compile them.
NO_PTXAS = {"NULL_GPU_NO_PTXAS": "1"}


def on_gpus(fn, ranks, *args, **options):
    """Each rank's result of `fn(rt, *args)`."""
    return harness.run_ranks(fn, ranks, *args, backend="cuda", threads=1, **options)


def on_gpu(fn, *args, **options):
    return on_gpus(fn, 1, *args, **options)[0]


def in_a_rank(test=None, *, ranks=1, **options):
    """Runs a test's body, which takes `rt`, in each rank of a job of its own. Its name must be global."""
    if test is None:
        return functools.partial(in_a_rank, ranks=ranks, **options)

    def launch():
        on_gpus(_run_body, ranks, launch, **options)

    launch.__module__, launch.__qualname__, launch.body = test.__module__, test.__qualname__, test
    return launch


def _run_body(rt, test):
    test.body(rt)
