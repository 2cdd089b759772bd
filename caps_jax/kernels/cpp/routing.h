// The streamed form, which recomputes the votes, with one example in each SIMD lane. Weights are
// broadcast, so only the weights' gradient ever sums across lanes.
//
// With votes V_ij = u_i W_ij, a guide g (routing/dynamic.py) and the gradient ds of the sums s:
//   c_i  = softmax_j(V_ij . g_j)                     s_j  = sum_i c_ij V_ij
//   a_ij = V_ij . ds_j                               dg_j = sum_i db_ij V_ij
//   db_ij = c_ij (a_ij - sum_k c_ik a_ik)            dV_ij = c_ij ds_j + db_ij g_j

// The number of children that are processed together, so that they share each load of a probe.
constexpr int kGroup = 4;

inline float UniformCoupling(const Routing& r) { return 1.0f / (r.parents + r.leaky); }

inline const float* Weights(const Routing& r, Index child) {
  return r.w + child % r.types * r.parents * r.in_dim * r.out_dim;
}

inline Index RowsInBlock(const Routing& r, Index row_block) {
  return std::min<Index>(kLanes, r.rows - row_block * kLanes);
}

// The rows of u are too far apart for the hardware prefetcher.
inline void PrefetchTile(const Routing& r, Index row, Index child) {
  for (Index n = row; n < std::min(r.rows, row + kLanes); ++n) {
    Prefetch(r.u, (n * r.children + child) * r.in_dim, kChildTile * r.in_dim);
  }
}

inline void LoadProbes(const Routing& r, Index row_block, Vec* probes) {
  const Index size = r.parents * r.out_dim;
  for (Index k = 0; k < r.num_probes; ++k) {
    ToLanes(r.probes + (k * r.rows + row_block * kLanes) * size, size, RowsInBlock(r, row_block),
            size, probes + k * size);
  }
}

// Adds to `vote` the components of a child's vote that start at `w`, in a matrix [D, O].
template <int kWidth>
CAPS_INLINE inline void AddVote(const Vec* u, const float* w, Index D, Index O,
                                Vec (&vote)[kWidth]) {
  for (Index d = 0; d < D; ++d, w += O) {
    CAPS_UNROLL for (int o = 0; o < kWidth; ++o) vote[o] += u[d] * w[o];
  }
}

// Uses two accumulators, so that each product need not wait for the previous one.
template <int kWidth>
CAPS_INLINE inline Vec Dot(const Vec (&vote)[kWidth], const Vec* probe, Vec start) {
  Vec sums[2] = {start};
  CAPS_UNROLL for (int o = 0; o < kWidth; ++o) sums[o % 2] += vote[o] * probe[o];
  return sums[0] + sums[1];
}

// Turns the logits of kCount children, `stride` apart, into couplings. The steps of one softmax
// depend on each other, so interleaving several children is faster.
template <int kCount = 1>
inline void Softmax(Vec* logits, Index parents, bool leaky, Index stride = 0) {
  Vec top[kCount], total[kCount];
  CAPS_UNROLL for (int i = 0; i < kCount; ++i) top[i] = leaky ? Vec{} : logits[i * stride];
  for (Vec* x = logits; x < logits + parents; ++x) {
    CAPS_UNROLL for (int i = 0; i < kCount; ++i) {
      top[i] = x[i * stride] > top[i] ? x[i * stride] : top[i];
    }
  }
  CAPS_UNROLL for (int i = 0; i < kCount; ++i) total[i] = leaky ? Exp(-top[i]) : Vec{};
  for (Vec* x = logits; x < logits + parents; ++x) {
    CAPS_UNROLL for (int i = 0; i < kCount; ++i) {
      total[i] += x[i * stride] = Exp(x[i * stride] - top[i]);
    }
  }
  CAPS_UNROLL for (int i = 0; i < kCount; ++i) total[i] = 1.0f / total[i];
  for (Vec* x = logits; x < logits + parents; ++x) {
    CAPS_UNROLL for (int i = 0; i < kCount; ++i) x[i * stride] *= total[i];
  }
}

// Turns (c, a) into (db, c): the factors of g and of ds in the votes' gradient.
inline void SoftmaxGrad(Vec* c, Vec* a, Index parents, bool fixed_couplings) {
  Vec mean{};
  for (Index j = 0; j < parents; ++j) mean += c[j] * a[j];
  for (Index j = 0; j < parents; ++j) {
    const Vec coupling = c[j];
    c[j] = fixed_couplings ? Vec{} : coupling * (a[j] - mean);
    a[j] = coupling;
  }
}

// Fills factors [probe, kGroup, J] for `count` children: c for a lone g, and (db, c) for each
// pair (g, ds). Unless it is null, votes [J, kGroup, O] is filled too.
inline void Weigh(const Routing& r, Index child, Index count, const Vec* u, const Vec* probes,
                  Index num_probes, Vec* votes, Vec* factors) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim;
  const float* w[kGroup];
  for (Index i = 0; i < count; ++i) w[i] = Weights(r, child + i);
  InBlocks<kRegisters / 2>(0, O, [&](Index o0, auto width) CAPS_INLINE {
    for (Index j = 0; j < J; ++j) {
      for (Index i = 0; i < count; ++i) {
        if (o0 == 0) Prefetch(w[i], (kGroup * J + j) * D * O, D * O);
        constexpr int kWidth = decltype(width)::value;
        Vec vote[kWidth] = {};
        AddVote(u + i * D, w[i] + j * D * O + o0, D, O, vote);
        if (votes) {
          Vec* to = votes + (j * kGroup + i) * O + o0;
          CAPS_UNROLL for (int o = 0; o < kWidth; ++o) to[o] = vote[o];
        }
        for (Index k = 0; k < num_probes; ++k) {
          Vec& logit = factors[(k * kGroup + i) * J + j];
          logit = Dot(vote, probes + (k * J + j) * O + o0, o0 ? logit : Vec{});
        }
      }
    }
  });
  for (Index k = 0; k < num_probes; k += 2) {
    for (Index i = 0; i < count; ++i) {
      Vec* logits = factors + (k * kGroup + i) * J;
      Softmax(logits, J, r.leaky);
      if (k + 1 < num_probes) SoftmaxGrad(logits, logits + kGroup * J, J, r.fixed_couplings);
    }
  }
}

// sums [J, O] = the votes of `count` children, unweighted.
inline void SumVotes(const Routing& r, Index child, Index count, const Vec* u, Vec* sums) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim;
  const float* w[kChildTile];
  for (Index i = 0; i < count; ++i) w[i] = Weights(r, child + i);
  for (Index j = 0; j < J; ++j) {
    InBlocks<kRegisters / 2>(0, O, [&](Index o0, auto width) CAPS_INLINE {
      constexpr int kWidth = decltype(width)::value;
      Vec sum[kWidth] = {};
      for (Index i = 0; i < count; ++i) {
        if (o0 == 0) Prefetch(w[i], (j + 1) * D * O, D * O);
        AddVote(u + i * D, w[i] + j * D * O + o0, D, O, sum);
      }
      CAPS_UNROLL for (int o = 0; o < kWidth; ++o) sums[j * O + o0 + o] = sum[o];
    });
  }
}

// sums [J, O] += votes [J, kGroup, O], weighted by factors [kGroup, J].
inline void AddWeighted(Index count, Index J, Index O, const Vec* votes, const Vec* factors,
                        Vec* sums) {
  for (Index j = 0; j < J; ++j) {
    Contract<1, 8>(
        1, O, count, [=](Index, Index i) { return factors[i * J + j]; },
        [=](Index i, Index o) { return votes[(j * kGroup + i) * O + o]; },
        [=](Index, Index o, Vec sum) { sums[j * O + o] += sum; });
  }
}

// Writes the sums over one part of the children to out [parts, rows, J, O]. Without probes they are
// s under uniform couplings; with (g) they are s; with (g, ds) they are dg.
void RouteSums(const Routing& r, Index row_block, Index part, Index parts, float* out) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, size = J * O;
  const Index rows = RowsInBlock(r, row_block), row = row_block * kLanes;
  const Scratch u(kChildTile * D), probes(r.num_probes * size), votes(kGroup * size);
  const Scratch factors(r.num_probes * kGroup * J), tile_sums(size), sums(size);
  const float scale = r.num_probes ? 1.0f : UniformCoupling(r);
  LoadProbes(r, row_block, probes.at(0));
  sums.Zero();
  const Index end = r.children * (part + 1) / parts;
  for (Index child = r.children * part / parts; child < end; child += kChildTile) {
    const Index tile = std::min(kChildTile, end - child);
    ToLanes(r.u + (row * r.children + child) * D, r.children * D, rows, tile * D, u.at(0));
    PrefetchTile(r, row, child + tile);
    // Summing in two levels keeps rounding small over many children.
    if (r.num_probes == 0) {
      SumVotes(r, child, tile, u.at(0), tile_sums.at(0));
    } else {
      tile_sums.Zero();
      for (Index i = 0; i < tile; i += kGroup) {
        const Index count = std::min<Index>(kGroup, tile - i);
        Weigh(r, child + i, count, u.at(i * D), probes.at(0), r.num_probes, votes.at(0),
              factors.at(0));
        AddWeighted(count, J, O, votes.at(0), factors.at(0), tile_sums.at(0));
      }
    }
    for (Index n = 0; n < size; ++n) sums[n] += scale * tile_sums[n];
  }
  FromLanes(sums.at(0), size, rows, size, out + (part * r.rows + row) * size);
}

// Writes the gradient of `count` children's votes to dvotes [kGroup, stride], and adds the
// children's own gradient to du [kGroup, D].
inline void VoteGrads(const Routing& r, Index child, Index count, const Vec* probes,
                      const Vec* factors, Vec* dvotes, Index stride, Vec* du) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim;
  const float* weights[kGroup];
  for (Index i = 0; i < count; ++i) weights[i] = Weights(r, child + i);
  for (Index j = 0; j < J; ++j) {
    Contract<kGroup, kRegisters / 8>(
        count, O, r.num_probes, [=](Index i, Index k) { return factors[(k * kGroup + i) * J + j]; },
        [=](Index k, Index o) { return probes[(k * J + j) * O + o]; },
        [=](Index i, Index o, Vec sum) { dvotes[i * stride + j * O + o] = sum; });
    for (Index i = 0; i < count; ++i) {
      const float* w = weights[i] + j * D * O;
      Contract<1, 8>(
          1, D, O, [=](Index, Index o) { return dvotes[i * stride + j * O + o]; },
          [=](Index o, Index d) { return w[d * O + o]; },
          [=](Index, Index d, Vec sum) { du[i * D + d] += sum; });
    }
  }
}

// dw [D, squares] += u [D] times dvotes [squares * kLanes], summed over the examples. Each square
// of dvotes is transposed first, so in dw the lanes run along the flattened [J, O].
inline void AddWeightGrad(const Vec* u, const Vec* dvotes, Index D, Index squares, Vec* dw) {
  const float* scalars = reinterpret_cast<const float*>(u);
  for (Index n = 0; n < squares; ++n) {
    Vec square[kLanes];
    CAPS_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = dvotes[n * kLanes + k];
    Transpose(square);
    for (Index d = 0; d < D; ++d) {
      Vec sums[2] = {};
      CAPS_UNROLL for (int row = 0; row < kLanes; ++row) {
        sums[row % 2] += scalars[d * kLanes + row] * square[row];
      }
      dw[d * squares + n] += sums[0] + sums[1];
    }
  }
}

// Computes du, and one part of dw [parts, T, J, D, O], for a tile of child types. The probes are
// (g, ds) for each iteration after the first, and last the first iteration's ds. A part is a range
// of the (row block, position) pairs that use these types.
void RouteInputGrads(const Routing& r, Index type_tile, Index part, Index parts, float* du_out,
                     float* dw_out) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, paired = r.num_probes - 1;
  const Index squares = CeilDiv(J * O, kLanes), padded = squares * kLanes;
  const Index type = type_tile * kChildTile, tile = std::min(kChildTile, r.types - type);
  const Scratch u(tile * D), du(tile * D), dw(tile * D * squares), probes(r.num_probes * J * O);
  const Scratch dvotes(kGroup * padded), factors(r.num_probes * kGroup * J);
  dw.Zero();
  dvotes.Zero();
  for (Index n = 0; n < kGroup * J; ++n) factors[paired * kGroup * J + n] = Splat(UniformCoupling(r));

  const Index positions = r.children / r.types, pairs = CeilDiv(r.rows, kLanes) * positions;
  const Index begin = pairs * part / parts, end = pairs * (part + 1) / parts;
  for (Index pair = begin; pair < end; ++pair) {
    const Index row_block = pair / positions, position = pair % positions;
    const Index rows = RowsInBlock(r, row_block);
    const Index offset = (row_block * kLanes * r.children + position * r.types + type) * D;
    if (pair == begin || position == 0) LoadProbes(r, row_block, probes.at(0));
    ToLanes(r.u + offset, r.children * D, rows, tile * D, u.at(0));
    PrefetchTile(r, (pair + 1) / positions * kLanes, (pair + 1) % positions * r.types + type);
    du.Zero();
    for (Index i = 0; i < tile; i += kGroup) {
      const Index count = std::min<Index>(kGroup, tile - i);
      if (paired) Weigh(r, type + i, count, u.at(i * D), probes.at(0), paired, {}, factors.at(0));
      VoteGrads(r, type + i, count, probes.at(0), factors.at(0), dvotes.at(0), padded, du.at(i * D));
      for (Index n = i; n < i + count; ++n) {
        AddWeightGrad(u.at(n * D), dvotes.at((n - i) * padded), D, squares, dw.at(n * D * squares));
      }
    }
    FromLanes(du.at(0), r.children * D, rows, tile * D, du_out + offset);
  }

  dw_out += (part * r.types + type) * J * D * O;
  for (Index i = 0; i < tile; ++i) {
    for (Index j = 0; j < J; ++j) {
      for (Index d = 0; d < D; ++d, dw_out += O) {
        std::copy_n(dw.floats() + (i * D + d) * padded + j * O, O, dw_out);
      }
    }
  }
}
