import os
import shutil

import hypothesis
import jax
import pytest

from caps_jax.kernels import native, table
from caps_jax.kernels.gpu import layouts as gpu
from tests import emulator, tiny, ways

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests, and the processes that they start, compile the same small programs.

    CI names a folder, so that its several calls of pytest share it.
    """
    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    folder = os.environ.get("CAPS_JAX_TEST_CACHE") or str(shared / "compiled")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", folder)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield folder


@pytest.fixture
def sweeps_on_one_device(monkeypatch):
    """Each device that takes a trial compiles for itself. A lone run still has all four."""
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1])


@pytest.fixture
def each_vector_width():
    """Yields once for each instruction set that this CPU has, with the C++ switched to it."""
    library = native.library()

    def switch(lanes):
        jax.block_until_ready(jax.live_arrays())
        library.caps_limit_lanes(lanes)
        return library.caps_lanes() == lanes

    yield lambda: filter(switch, (4, 8, 16))
    switch(16)


@pytest.fixture
def without_kernel(monkeypatch):
    """As after an install with no compiler."""
    monkeypatch.setattr(native, "library_name", lambda: "_cpu_never_built")
    monkeypatch.setattr(native, "library", native.library.__wrapped__)


@pytest.fixture
def interpreted(monkeypatch, compilation_cache):
    """Runs the accelerators' kernels on the CPU, which the library itself never does.

    "gpu" is emulated, with float32's accuracy unless the precision is "high". "tpu" is interpreted.
    """
    emulator.install(monkeypatch, f"{compilation_cache}/emulated")
    monkeypatch.setattr(gpu, "BACK_END", ways.EMULATED_GPU.back_end)
    others = [x for x in table.LAYOUTS if x.back_end.name not in ("gpu", "tpu")]
    monkeypatch.setattr(table, "LAYOUTS", [ways.EMULATED_GPU, ways.INTERPRETED_TPU, *others])


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A tiny run that was never interrupted. Do not change it."""
    workdir = tmp_path_factory.mktemp("finished")
    tiny.train(workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def halfway(copy):
    """The copy as it was at its checkpoint of step 3, but for later lines in the log."""
    (copy / "result.json").unlink()
    shutil.rmtree(copy / "checkpoints/6")
    return copy
