"""XLA's own compiler for an H100 takes the routing, and makes few kernels of it. Nothing is run."""

import pytest

from experiments.benchmarks.workloads import WORKLOADS
from experiments.compile import compile_only_devices, count_work, lower_layer
from tests import tiny

PROGRAM = """
%body (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %a = f32[8]{0} fusion(%p), kind=kLoop, calls=%fused
}

ENTRY %main (x: f32[8]) -> bf16[2,4] {
  %x = f32[8]{0} parameter(0)
  %w = f32[8]{0} while(%x), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %y = (bf16[2,4]{1,0}, s8[0]{0}) custom-call(%w, %x), custom_call_target="__cublas"
}
"""


def test_a_loops_launches_count_for_each_trip():
    assert count_work(PROGRAM) == (3 + 1, 3 * 64 + 64 + 16)


def work(workload, way):
    lowered = lower_layer(WORKLOADS[workload], way, "float32", compile_only_devices("h100"))
    text = lowered.compile().as_text()
    assert ("caps_route_grads" in text) == (way == "gpu")
    return count_work(text)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("workload", "way", "launches", "mib"),
    [
        ("paper", "default", 42, 1500),
        ("shared", "default", 74, 400),
        ("sequence768", "default", 42, 140),
        ("iters1", "default", 16, 100),
        ("paper", "gpu", 68, 480),
    ],
)
def test_launches_and_traffic(workload, way, launches, mib):
    found = work(workload, way)
    assert 3 < found.launches <= launches
    assert found.traffic <= mib * 2**20


@pytest.mark.gpu_compiler
def test_the_command_compiles_every_way():
    process = tiny.python(
        "-m", "experiments.compile", "--target=h100", "--workload=batch16,photo_step"
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("launches") == 6 + 2
