"""Lets a user's modules be written as Flax's own examples are: with a mode, keys and `sow`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from caps_jax.losses import AuxLoss

T = TypeVar("T")

# The arguments that say whether a call is for training, with their values in training.
MODE_ARGUMENTS = dict.fromkeys(("train", "training", "is_train", "is_training"), True)
MODE_ARGUMENTS |= dict.fromkeys(("deterministic", "use_running_average", "inference"), False)


class Mode(nnx.Module):
    """Holds the values of those arguments that a user's callable names. `eval()` switches it."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        names = inspect.signature(function).parameters if function else {}
        self.names = tuple(name for name in MODE_ARGUMENTS if name in names)
        self.rngs = nnx.Rngs(0) if "rngs" in names else None  # The runner reseeds it at each step.
        self.deterministic = False

    def arguments(self) -> dict[str, Any]:
        values = {name: MODE_ARGUMENTS[name] != self.deterministic for name in self.names}
        return values if self.rngs is None else values | {"rngs": self.rngs}


def with_aux_losses(model: nnx.Module, call: Callable[[], T]) -> tuple[T, nnx.State]:
    """Returns the result of a call that uses `model`, and the `AuxLoss` terms that it has sown."""

    def without_marks_on_containers(_: nnx.Module) -> T:
        for _path, module in nnx.iter_modules(model):
            # The mark that `nnx.capture` leaves would count as one of the container's items.
            if isinstance(module, nnx.Dict | nnx.List) and hasattr(module, "__captures__"):
                delattr(module, "__captures__")
        return call()

    return nnx.capture(without_marks_on_containers, AuxLoss)(model)


def ignoring_sown_values(module: T) -> T:
    """Makes `sow` do nothing in a user's modules, outside `nnx.capture`. Flax would warn there."""
    if isinstance(module, nnx.Module):
        for _, part in nnx.iter_modules(module):
            if not type(part).__module__.startswith(("flax.", "caps_jax.")):
                part.__captures__ = nnx.data(())  # type: ignore[attr-defined]
    return module


def keep_arrays_as_data(model: nnx.Module) -> None:
    """Flax holds an attribute that is an array as data, but not if the array is being traced."""
    for _, module in nnx.iter_modules(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(module, name, nnx.data(value))
