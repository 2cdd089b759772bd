"""What a row of the table of layouts holds (see table.py).

A pass is one sweep over the children. A form is a way to arrange its arithmetic, and a layout is
one back end's code for a form. With votes V_ij = u_i W_tj, guides g_j (see routing/dynamic.py), and
P = I / T positions whose children share a matrix, the forms are:

    streamed    recomputes each vote in each pass, and stores none
    cached      recomputes the votes too, but saves the couplings for the gradient
    stored      computes the votes once, and stores them
    projected   has no votes: V_ij . g_j = u_i . (W_tj g_j), and s_j = sum_t (sum_p c_ij u_i) W_tj
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from caps_jax import capsules
from caps_jax.capsules import Precision

ANY_PLATFORM = "default"  # This is its name in `lax.platform_dependent`.

# A layout that saves residuals has its loop unrolled, which compiles slowly beyond this.
MAX_UNROLLED_PASSES = 32


class Sizes(NamedTuple):
    """The sizes B, P, T, J, D and O of a routing. A row is one example of the batch."""

    rows: int
    positions: int
    types: int
    parents: int
    in_dim: int
    out_dim: int

    @classmethod
    def from_shapes(cls, u_shape: Sequence[int], w_shape: Sequence[int]) -> "Sizes":
        """Returns the sizes for `u [B, I, D]` and `w [T, J, D, O]`."""
        return cls(u_shape[0], u_shape[1] // w_shape[0], *w_shape)

    @property
    def children(self) -> int:
        """The number of an example's children, I."""
        return self.positions * self.types

    @property
    def couplings(self) -> int:
        """The number of couplings in one iteration, B I J."""
        return self.rows * self.children * self.parents

    @property
    def votes(self) -> int:
        """The number of values in the votes, B I J O."""
        return self.couplings * self.out_dim

    @property
    def queries(self) -> int:
        """The number of values in the projected form's W_tj g_j, B T J D."""
        return self.rows * self.types * self.parents * self.in_dim

    @property
    def weights(self) -> int:
        """The number of values in the matrices, T J D O."""
        return self.types * self.parents * self.in_dim * self.out_dim


class Problem(NamedTuple):
    """What a layout's cost and memory depend on."""

    sizes: Sizes
    iters: int
    has_logits: bool = False

    @property
    def later(self) -> int:
        """The number of passes whose couplings are not uniform."""
        return self.iters - 1 + self.has_logits

    @property
    def sweeps(self) -> int:
        """The sweeps over the children with gradients: each pass, its guide's, and two more."""
        return 2 * self.later + 3


class Inputs(NamedTuple):
    """One device's children `u [B, I, D]`, `w [T, J, D, O]`, and any initial logits `[B, I, J]`."""

    u: Array
    w: Array
    logits: Array | None = None
    leaky: bool = False
    precision: Precision = None

    @property
    def sizes(self) -> Sizes:
        return Sizes.from_shapes(self.u.shape, self.w.shape)


@dataclasses.dataclass(frozen=True)
class BackEnd:
    """What the layouts of one back end share.

    Attributes:
        name: Its name in `implementation=`.
        platform: The name of its platform in JAX's lowering, or `ANY_PLATFORM`.
        precedence: Of the back ends that can run, only those with the lowest precedence compete by
            cost. So back ends that share a precedence must have costs for the same machine.
        is_kernel: Whether its layouts make `Passes`. If not, they are those of xla.py.
        load_error: Returns why this machine cannot use it and how to fix that, or None.
        takes_bfloat16: If False, the inputs are cast to float32 first.
        squash: The squash that is applied to the sums `[B, J, O]` between its passes.
    """

    name: str
    platform: str
    precedence: int
    is_kernel: bool = True
    load_error: Callable[[], str | None] = lambda: None
    takes_bfloat16: bool = False
    squash: Callable[[Array], Array] = capsules.squash


@dataclasses.dataclass(frozen=True)
class Layout:
    """One back end's code for a form.

    Attributes:
        make_passes: Returns the passes for some inputs.
        cost: Estimates the seconds that a problem takes with gradients. An infinite cost means
            that the layout is taken only if there is no other.
        bytes: Estimates the memory that a gradient holds, beyond the inputs and their gradients.
        refusal: Returns why the layout does not support a problem, or None if it does.
        halves_cost: If its passes are also `Halves`, estimates the seconds that a problem takes
            on those, with gradients.
    """

    back_end: BackEnd
    form: str
    make_passes: Callable[[Inputs], Any]
    cost: Callable[[Problem], float]
    bytes: Callable[[Problem], int]
    refusal: Callable[[Problem], str | None] = lambda _: None
    halves_cost: Callable[[Problem], float] | None = None

    @property
    def name(self) -> str:
        return f"{self.back_end.name}:{self.form}"


def min_multiplications(sizes: Sizes, passes: int) -> int:
    """Counts the multiplications of the cheapest known form. Its first pass uses only sum_p u_i."""
    matrix, later = sizes.in_dim * sizes.out_dim, 2 * (passes - 1)
    stored = sizes.positions * (matrix + later * sizes.out_dim)
    projected = matrix + later * (matrix + sizes.positions * sizes.in_dim)
    return sizes.rows * sizes.types * sizes.parents * min(stored, projected)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def even_block(count: int, max_size: int) -> int:
    """Returns a block size from 1 to `max_size` that splits `count` with little padding."""
    return math.ceil(count / math.ceil(count / max(1, max_size)))
