// The two halves of a pass, for a routing that makes its own couplings. As in routing.h, the votes
// are recomputed with one example in each SIMD lane. The factors are [rows, children, J].

// Calls body(child, count, u) for each tile of one part of the children, with u in the lanes.
template <class Body>
CAPS_INLINE inline void InChildTiles(const Routing& r, Index row_block, Index part, Index parts,
                                     Body body) {
  const Index D = r.in_dim, row = row_block * kLanes;
  const Scratch u(kChildTile * D);
  const auto [begin, end] = Share(r.children, part, parts);
  for (Index child = begin; child < end; child += kChildTile) {
    const Index count = std::min(kChildTile, end - child);
    ToLanes(r.u + (row * r.children + child) * D, r.children * D, RowsInBlock(r, row_block),
            count * D, u.at(0));
    body(child, count, u.at(0));
  }
}

// Prefetches the nth of `shares` shares of the rows of u and `factors`, for the tile at `child`.
inline void PrefetchTile(const Routing& r, const float* factors, Index row_block, Index child,
                         Index n, Index shares) {
  const Range some = Share(RowsInBlock(r, row_block), n, shares);
  const Range rows = {row_block * kLanes + some.begin, row_block * kLanes + some.end};
  PrefetchChildren(r, rows, child, kChildTile);
  PrefetchFactors(r, factors, rows, child, kChildTile);
}

// Writes V_ij . p_j for one part of the children to out [rows, children, J]. There is one probe.
void Agreement(const Routing& r, Index row_block, Index part, Index parts, float* out) {
  const Index J = r.parents, D = r.in_dim, row = row_block * kLanes;
  const Scratch probe(J * r.out_dim), dots(kChildTile * J);
  LoadProbes(r, row_block, probe.at(0));
  InChildTiles(r, row_block, part, parts, [&](Index child, Index count, const Vec* u) CAPS_INLINE {
    for (Index i = 0; i < count; i += kGroup) {
      PrefetchTile(r, out, row_block, child + count, i / kGroup, kChildTile / kGroup);
      DotVotes(r, child + i, std::min<Index>(kGroup, count - i), u + i * D, probe.at(0), 1,
               dots.at(i * J), [](auto&&...) {});
    }
    FromLanes(dots.at(0), r.children * J, RowsInBlock(r, row_block), count * J,
              out + (row * r.children + child) * J);
  });
}

// Writes sum_i f_ij V_ij over one part of the children to out [parts, rows, J, O].
void WeightedSum(const Routing& r, const float* factors, Index row_block, Index part, Index parts,
                 float* out) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, size = J * O;
  const Index row = row_block * kLanes, rows = RowsInBlock(r, row_block);
  const Scratch f(kChildTile * J), sums(size);
  sums.Zero();
  InChildTiles(r, row_block, part, parts, [&](Index child, Index count, const Vec* u) CAPS_INLINE {
    ToLanes(factors + (row * r.children + child) * J, r.children * J, rows, count * J, f.at(0));
    const float* w[kChildTile];
    for (Index i = 0; i < count; ++i) w[i] = Weights(r, child + i);
    for (Index j = 0; j < J; ++j) {
      PrefetchTile(r, factors, row_block, child + count, j, J);
      InBlocks<kRegisters / 2>(0, O, [&](Index o0, auto width) CAPS_INLINE {
        constexpr int kWidth = decltype(width)::value;
        Vec sum[kWidth] = {};
        for (Index i = 0; i < count; ++i) {
          const Vec factor = f[i * J + j];
          const float* matrix = w[i] + j * D * O + o0;
          for (Index d = 0; d < D; ++d, matrix += O) {
            const Vec weighted = factor * u[i * D + d];
            CAPS_UNROLL for (int o = 0; o < kWidth; ++o) sum[o] += weighted * matrix[o];
          }
        }
        CAPS_UNROLL for (int o = 0; o < kWidth; ++o) sums[j * O + o0 + o] += sum[o];
      });
    }
  });
  FromLanes(sums.at(0), size, rows, size, out + (part * r.rows + row) * size);
}
