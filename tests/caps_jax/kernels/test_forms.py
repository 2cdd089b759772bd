from types import SimpleNamespace

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caps_jax.kernels import forms
from caps_jax.kernels.forms import Sizes
from experiments.benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("sizes", "on_kernel", "on_gpu"),
    [
        (WORKLOADS["paper"].sizes, "cached", "stored"),
        (Sizes(1024, 1, 18_432, 10, 8, 16), "streamed", "streamed"),
        (WORKLOADS["batch1"].sizes, "stored", "stored"),
        (WORKLOADS["shared"].sizes, "projected", "projected"),
        (WORKLOADS["sequence768"].sizes, "projected", "stored"),
        (Sizes(128, 1, 64, 10, 512, 16), "stored", "stored"),
    ],
    ids=str,
)
def test_the_choice(sizes, on_kernel, on_gpu):
    assert forms.choose("cpu", "cpu", sizes, 3) == on_kernel
    assert forms.choose("xla", "default", sizes, 3) == on_gpu


@pytest.mark.parametrize(("gib", "form"), [(12, "streamed"), (59, "stored")])
def test_an_accelerator_streams_only_what_would_not_fit(gib, form, monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": gib * 2**30})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert forms.choose("xla", "default", Sizes(512, 1, 18_432, 10, 8, 16), 3) == form


@given(
    st.sampled_from(["cpu", "xla"]),
    st.integers(0, 5000),
    st.lists(st.integers(1, 5000), min_size=5, max_size=5),
    st.integers(1, 9),
)
def test_whatever_is_chosen_on_a_cpu_holds_at_most_two_gib(back_end, rows, others, passes):
    sizes = Sizes(rows, *others)
    form = forms.choose(back_end, "cpu", sizes, passes)
    assert forms.footprint(back_end, form, sizes, passes) <= 2**31


def test_many_iterations_take_the_form_whose_loop_stays_rolled():
    sequences = Sizes(32, 128, 1, 10, 256, 16)
    assert [forms.choose("cpu", "cpu", sequences, n) for n in (5, 100)] == ["projected", "streamed"]
