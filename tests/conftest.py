import gc
import os
import sys

# Before torch loads. Tests run side by side, and most of them start several processes.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# Tests that run inside a cluster job must not take its variables for their own.
for name in [name for name in os.environ if name.startswith(("SLURM_", "PMI_", "OMPI_COMM_", "PALS_", "PBS_"))]:
    if name != "SLURM_CONF":
        del os.environ[name]
# Without cached bytecode, each of several hundred jobs would compile its test's modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

import pytest  # noqa: E402

from tests.support import harness  # noqa: E402

# So that a failure shows the numbers.
pytest.register_assert_rewrite("tests.support.checkpoint_kit", "tests.support.layouts")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEVKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test():
    yield
    harness.clean_up()


@pytest.fixture(autouse=True)
def _messages_name_flags():
    """As under a command. A test of a script's own messages starts a process."""
    from devkit.core.errors import using_flags

    with using_flags():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The collector would walk through the libraries' millions of objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(harness.YOUNG_OBJECTS)
        gc.enable()


def pytest_runtest_setup(item):
    for name in ("cuda", "xpu"):
        if item.get_closest_marker(name):
            from backends.registry import load_backend

            if reason := load_backend(name).unavailable_reason():
                pytest.skip(f"needs the {name} backend: {reason}")
