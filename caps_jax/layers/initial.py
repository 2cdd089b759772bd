"""The spread of initial vote matrices, for each routing."""

import bisect
import math

from caps_jax.routing import rules


def vote_std(kind: type[rules.Rule], shape: tuple[int, int, int, int], iters: int) -> float:
    """Takes unrelated children of length 0.5 to parents of about 0.6. `shape` is (I, J, D, O).

    Squashing squares short lengths, so a stack dies out unless each layer lengthens a little.
    Under uniform couplings the sums have a length of x = 0.5 std sqrt(I O) / J. Later iterations
    favour the votes that happen to agree with the guide g, which to first order adds
    x^2 |g| J / O. With many parents that term rules, so x is solved for, by bisection.
    """
    children, parents, in_dim, out_dim = shape
    if kind is rules.InvertedAttention:  # Its layer norm sets the length. This is the authors' own.
        return math.sqrt(parents / (children * in_dim))

    def guided(x: float, guide: float) -> float:
        return x + x * x * guide * parents / out_dim

    def last_length(x: float) -> float:
        if kind is rules.SelfAttention:
            return 1 - math.exp(-guided(x, x * parents / math.sqrt(out_dim)))
        guide = 0.0
        for _ in range(kind.passes or iters):
            length = 1 - 1 / (1 + guided(x, guide) ** 2)
            guide += length
        return length

    x = bisect.bisect(range(2000), 0.6, key=lambda n: last_length(n / 1000)) / 1000
    return 2 * x * parents / math.sqrt(children * out_dim)
