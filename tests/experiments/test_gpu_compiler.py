"""NVRTC, ptxas and XLA compile the routing for real GPUs, to little work. Nothing is run."""

import itertools
import re
import subprocess

import jax
import pytest

from caps_jax.kernels.gpu import launch
from experiments.benchmarks.workloads import WORKLOADS
from experiments.compile import compile_only_devices, count_work, lower_layer, lower_network
from tests import tiny

ARCHITECTURES = {"a100": "sm_80", "l4": "sm_89", "h100": "sm_90"}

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


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("target", "workload", "way", "on_kernel", "launches", "mib"),
    [
        *((target, "paper", "default", True, 24, 210) for target in ARCHITECTURES),
        ("h100", "shared", "default", True, 25, 180),
        ("h100", "iters1", "gpu", True, 8, 45),
        ("h100", "paper", "xla", False, 42, 1500),
        ("h100", "shared", "xla", False, 80, 400),
        ("h100", "sequence768", "default", False, 42, 140),
    ],
)
def test_launches_and_traffic(target, workload, way, on_kernel, launches, mib):
    lowered = lower_layer(WORKLOADS[workload], way, "float32", compile_only_devices(target))
    text = lowered.compile().as_text()
    assert (launch.XLA_TARGET in text) == on_kernel
    found = count_work(text)
    assert 3 < found.launches <= launches
    assert found.traffic <= mib * 2**20


@pytest.mark.gpu_compiler
@pytest.mark.parametrize(
    ("workload", "precision", "most_bytes"),
    [
        ("paper", "default", 32),
        ("paper", "highest", 32),
        ("conv", "default", 32),
        ("parents", "default", 1000),
    ],
)
def test_registers_hardly_spill(workload, precision, most_bytes, monkeypatch, tmp_path):
    from cuda import pathfinder

    to_ptx, kernels = launch.to_ptx, set()
    monkeypatch.setattr(launch, "to_ptx", lambda source: kernels.add(source) or to_ptx(source))
    jax.clear_caches()
    with jax.default_matmul_precision(precision):
        lower_layer(WORKLOADS[workload], "gpu", "float32", compile_only_devices("h100"))
    assert len(kernels) == 7
    ptxas = pathfinder.find_nvidia_binary_utility("ptxas")
    for source, architecture in itertools.product(kernels, ARCHITECTURES.values()):
        (tmp_path / "kernel.ptx").write_text(to_ptx(source))
        entry = "children_grad" if "WARPS 4" in source else "weights_grad"
        options = [f"--entry={entry}"] if "gradients.cu" in source else []
        command = [ptxas, "-v", f"-arch={architecture}", *options, "kernel.ptx"]
        report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        (spilled,) = re.findall(r"(\d+) bytes spill stores", report.stderr)
        assert int(spilled) <= most_bytes, (source, architecture)


@pytest.mark.gpu_compiler
def test_the_papers_step_has_the_kernel_and_no_large_filter():
    devices = compile_only_devices("h100")
    compiled = lower_network(WORKLOADS["step"], "default", "float32", devices).compile()
    text = compiled.as_text()
    assert launch.XLA_TARGET in text
    assert {*re.findall(r"window=\{size=(\w+)", text)} <= {"5x5", "6x6"}
    assert compiled.memory_analysis().temp_size_in_bytes < 300 * 2**20


@pytest.mark.gpu_compiler
def test_the_command_compiles_every_way():
    process = tiny.python("-m", "experiments.compile", "--target=l4", "--workload=batch16")
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("launches") == 6
