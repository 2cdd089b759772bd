"""Basic operations on capsules: squashing, lengths and votes."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

Precision = str | lax.Precision | None

# Vectors `[..., D]`, or a pair of poses `[..., D]` and their activations `[...]`.
Capsules = Array | tuple[Array, Array]

# JAX's names for the precisions and the algorithms whose products are no more exact than TF32's.
_UP_TO_TF32 = {"default", "fastest", "bfloat16", "high", "tensorfloat32"}
_UP_TO_TF32 |= {"tf32_tf32_f32", "bf16_bf16_f32", "bf16_bf16_bf16", "f16_f16_f32", "f16_f16_f16"}


def squash(s: ArrayLike, axis: int = -1) -> Array:
    """Shrinks each vector to a length below 1 and keeps its direction: s |s| / (1 + |s|^2).

    Equation 1 of Sabour, Frosst and Hinton (2017). No epsilon is added: the value and the
    gradient are right from the zero vector, where both are 0, to the largest floats.

    Args:
        s: Vectors, of any shape.
        axis: The axis that holds a vector's components.

    Returns:
        An array of the shape of `s`.

    Example:
        >>> print(squash(jnp.array([0.0, 1.0])))
        [0.  0.5]
    """
    (s,), dtype = widen(s)
    return _squash(s, axis).astype(dtype)


def exponential_squash(s: Array) -> Array:
    """Applies Efficient-CapsNet's squash, (1 - exp(-|s|)) s / |s|, along the last axis."""
    (s,), dtype = widen(s)
    n = _length(s, -1)
    short = n < jnp.finfo(s.dtype).eps ** (1 / 4)  # where the series is exact to rounding
    m, n = jnp.where(short, n, 0), jnp.where(short, 1, n)
    series = 1 - m / 2 * (1 - m / 3 * (1 - m / 4))
    return (s * jnp.where(short, series, (1 - jnp.exp(-n)) / n)).astype(dtype)


def capsule_length(v: ArrayLike, axis: int = -1) -> Array:
    """Returns the Euclidean length of each vector, with a gradient of 0 at the zero vector.

    Args:
        v: Vectors, of any shape.
        axis: The axis that holds a vector's components.

    Returns:
        An array of the shape of `v`, without `axis`.

    Example:
        >>> print(capsule_length(jnp.array([[3.0, 4.0], [0.0, 0.0]])))
        [5. 0.]
    """
    (v,), dtype = widen(v)
    return _length(v, axis).squeeze(axis).astype(dtype)


def poses_and_activations(capsules: Capsules) -> tuple[Array, Array]:
    """Returns capsules as a pair. The activation of a vector is its length."""
    return capsules if isinstance(capsules, tuple) else (capsules, capsule_length(capsules))


def as_vectors(capsules: Capsules) -> Array:
    """Returns capsules as vectors. Those of a pair have its activations as their lengths."""
    if not isinstance(capsules, tuple):
        return capsules
    poses, activations = capsules
    return poses * (activations / jnp.maximum(capsule_length(poses), 1e-12))[..., None]


def votes(u: ArrayLike, w: ArrayLike, *, precision: Precision = None) -> Array:
    """Returns each child's prediction of each parent: u[i] @ w[i % T, j].

    Args:
        u: Children, `[..., I, D]`.
        w: A matrix for each child type and parent, `[T, J, D, O]`. T divides I: T = I is the
            paper's layer, and a smaller T shares the matrices over positions.
        precision: The precision of the products, as in `jax.numpy.einsum`.

    Returns:
        Votes, `[..., I, J, O]`.

    Example:
        >>> votes(jnp.ones((5, 6, 8)), jnp.ones((3, 10, 8, 16))).shape
        (5, 6, 10, 16)
    """
    u, w = jnp.asarray(u), jnp.asarray(w)
    check_children_fit_weights(u, w)
    types, parents, in_dim, out_dim = w.shape
    by_position = u.reshape(*u.shape[:-2], u.shape[-2] // types, types, in_dim)
    products = jnp.einsum("...ptd,tjdo->...ptjo", by_position, w, precision=precision)
    return products.reshape(*u.shape[:-1], parents, out_dim)


def check_children_fit_weights(u: Array, w: Array) -> None:
    """Raises ValueError unless the shapes are `[..., I, D]` and `[T, J, D, O]`, T dividing I."""
    shapes = f"got u of shape {u.shape} and w of shape {w.shape}"
    if u.ndim < 2 or w.ndim != 4 or u.shape[-1] != w.shape[2]:
        raise ValueError(f"u must be [..., I, D] and w [T, J, D, O] with the same D, {shapes}")
    if 0 in (u.shape[-2], *w.shape):
        raise ValueError(f"only batch axes may be empty, {shapes}")
    if u.shape[-2] % w.shape[0]:
        raise ValueError(f"the number of types T must divide the number of children I, {shapes}")


def check_targets(targets: Array, shape: tuple[int, ...]) -> None:
    """Raises ValueError unless there is one target for each class of each example."""
    if targets.shape != shape:
        raise ValueError(
            f"targets must be multi-hot, of shape {shape}, got {targets.shape}; "
            "jax.nn.one_hot makes them from class numbers"
        )


def widen(*arrays: ArrayLike) -> tuple[list[Array], jnp.dtype]:
    """Returns the arrays in a common dtype of at least float32, and the dtype for the result."""
    given = [jnp.asarray(array) for array in arrays]
    dtype = jnp.result_type(*given, float)
    return [array.astype(jnp.promote_types(dtype, jnp.float32)) for array in given], dtype


def fixed_precision(precision: Precision) -> Precision:
    """Replaces None by JAX's setting, whose `with` block may end before a gradient is traced."""
    return precision or jax.default_matmul_precision.value or "default"


def is_highest(precision: Precision) -> bool:
    """Returns whether a precision asks for more than TF32. None stands for JAX's setting."""
    chosen = fixed_precision(precision)
    each = chosen if isinstance(chosen, tuple) else (chosen,)
    return any(str(getattr(x, "name", x)).lower() not in _UP_TO_TF32 for x in each)


def upcast(x: Array) -> Array:
    """Casts `x` to at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _polar(s: Array, axis: int) -> tuple[Array, Array]:
    """Returns the length and direction, both 0 at 0. Scaling first keeps the squares in range."""
    scale = lax.stop_gradient(jnp.abs(s).max(axis, keepdims=True))
    scale = jnp.minimum(scale, jnp.finfo(s.dtype).max / 8)  # or 1 / scale is flushed to zero
    zero = scale == 0
    scaled = s / jnp.where(zero, 1, scale)
    norm = jnp.sqrt(jnp.where(zero, 1, jnp.square(scaled).sum(axis, keepdims=True)))
    return scale * norm, scaled * (1 / norm)  # XLA would merge two divisions, and overflow.


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _length(v: Array, axis: int) -> Array:
    return _polar(v, axis)[0]


@_length.defjvp
def _length_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    length, direction = _polar(*primals, axis)
    return length, (direction * tangents[0]).sum(axis, keepdims=True)


def _squash_factors(n: Array) -> tuple[Array, Array, Array]:
    """Returns n^2, n and 1, each over 1 + n^2. A large n is inverted first, to avoid overflow."""
    short = n < 1
    m = jnp.where(short, n, 1 / jnp.where(short, 1, n))
    large = 1 / (1 + m * m)
    small = m * m * large
    return jnp.where(short, small, large), m * large, jnp.where(short, large, small)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _squash(s: Array, axis: int) -> Array:
    length, direction = _polar(s, axis)
    return _squash_factors(length)[0] * direction


@_squash.defjvp
def _squash_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    length, direction = _polar(*primals, axis)
    squashed, gain, rest = _squash_factors(length)
    radial = direction * (direction * tangents[0]).sum(axis, keepdims=True)
    return squashed * direction, gain * (tangents[0] - radial + 2 * rest * radial)
