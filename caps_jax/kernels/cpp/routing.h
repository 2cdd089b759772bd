// The streamed and cached forms, which recompute the votes, with one example in each SIMD lane.
// Weights are broadcast, so only the weights' gradient ever sums across lanes.
//
// With votes V_ij = u_i W_ij, a guide g (routing/dynamic.py) and the gradient ds of the sums s:
//   c_i  = softmax_j(V_ij . g_j)                     s_j  = sum_i c_ij V_ij
//   a_ij = V_ij . ds_j                               dg_j = sum_i db_ij V_ij
//   db_ij = c_ij (a_ij - sum_k c_ik a_ik)            dV_ij = c_ij ds_j + db_ij g_j
// Both c and db are called factors. The cached form saves them, and the streamed form does not.

// The most children that are processed together, so that they share each load of a probe.
constexpr int kGroup = 4;
constexpr Index kFirstCacheBytes = 32 << 10;

inline float UniformCoupling(const Routing& r) { return 1.0f / (r.parents + r.leaky); }

inline const float* Weights(const Routing& r, Index child) {
  return r.w + child % r.types * r.parents * r.in_dim * r.out_dim;
}

inline Index RowsInBlock(const Routing& r, Index row_block) {
  return std::min<Index>(kLanes, r.rows - row_block * kLanes);
}

// The rows of u are too far apart for the hardware prefetcher.
inline void PrefetchChildren(const Routing& r, Range rows, Index child, Index count) {
  for (Index row = rows.begin; row < std::min(r.rows, rows.end); ++row) {
    Prefetch(r.u, (row * r.children + child) * r.in_dim, count * r.in_dim);
  }
}

// The same for factors [rows, children, J].
inline void PrefetchFactors(const Routing& r, const float* factors, Range rows, Index child,
                            Index count) {
  for (Index row = rows.begin; row < std::min(r.rows, rows.end); ++row) {
    Prefetch(factors, (row * r.children + child) * r.parents, count * r.parents);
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

// The place of one row block's saved factors, within an array [rows / band, children, J, band].
struct FactorLanes {
  Index row, rows, stride, parents, start;

  FactorLanes(const Routing& r, Index row_block)
      : row(row_block * kLanes), rows(RowsInBlock(r, row_block)), stride(r.RowsInBand()),
        parents(r.parents), start(row / stride * stride * r.children * parents + row % stride) {}

  Index At(Index child, Index j) const { return start + (child * parents + j) * stride; }
};

// Computes the votes of `count` children, and their dot products with the probes as dots [probe,
// kGroup, J]. It calls use(child, j, o, vote) for each block of a vote's components from o on.
template <class Use>
CAPS_INLINE inline void DotVotes(const Routing& r, Index child, Index count, const Vec* u,
                                 const Vec* probes, Index num_probes, Vec* dots, Use use) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim;
  const float* w[kGroup];
  for (Index i = 0; i < count; ++i) w[i] = Weights(r, child + i);
  InBlocks<kRegisters / 2>(0, O, [&](Index o0, auto width) CAPS_INLINE {
    for (Index j = 0; j < J; ++j) {
      for (Index i = 0; i < count; ++i) {
        Vec vote[decltype(width)::value] = {};
        AddVote(u + i * D, w[i] + j * D * O + o0, D, O, vote);
        for (Index k = 0; k < num_probes; ++k) {
          Vec& dot = dots[(k * kGroup + i) * J + j];
          dot = Dot(vote, probes + (k * J + j) * O + o0, o0 ? dot : Vec{});
        }
        use(i, j, o0, vote);
      }
    }
  });
}

// sums [J, O] += the votes of `count` children, unweighted.
inline void AddVotes(const Routing& r, Index child, Index count, const Vec* u, Vec* sums) {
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
      CAPS_UNROLL for (int o = 0; o < kWidth; ++o) sums[j * O + o0 + o] += sum[o];
    });
  }
}

// Adds up weighted votes. A child's factors are known only after all of its votes, so the votes
// wait in a slot, and are added when the next child's replace them. That takes one sweep over them.
class WeightedSums {
 public:
  WeightedSums(const Routing& r, const Vec* probes, Vec* sums)
      : r_(r), probes_(probes), sums_(sums) {
    votes_.Zero();
    factors_.Zero();
  }

  // The children that are processed together: one, if its votes, probe and sums then stay in cache.
  Index slots() const { return slots_; }

  // Takes `count` children. weigh(child, dots, factors) must fill each one's factors [J].
  template <class Weigh>
  CAPS_INLINE void Add(Index child, Index count, const Vec* u, Weigh weigh) {
    const Index J = r_.parents, O = r_.out_dim, slots = slots_;
    Vec *votes = votes_.at(0), *factors = factors_.at(0), *all_sums = sums_;
    const auto replace = [=](Index i, Index j, Index o0, const auto& vote) CAPS_INLINE {
      constexpr int kWidth = sizeof vote / sizeof(Vec);
      const Vec factor = factors[i * J + j];
      Vec *waiting = votes + (j * slots + i) * O + o0, *sums = all_sums + j * O + o0;
      CAPS_UNROLL for (int o = 0; o < kWidth; ++o) {
        sums[o] += factor * waiting[o];
        waiting[o] = vote[o];
      }
    };
    if (slots == 1 && r_.num_probes == 1) {  // Constants let the compiler drop two short loops.
      DotVotes(r_, child, 1, u, probes_, 1, dots_.at(0), replace);
    } else {
      DotVotes(r_, child, count, u, probes_, r_.num_probes, dots_.at(0), replace);
    }
    for (Index i = 0; i < count; ++i) weigh(child + i, dots_.at(i * J), factors + i * J);
  }

  void Finish() {
    const Index J = r_.parents, O = r_.out_dim;
    for (Index j = 0; j < J; ++j) {
      for (Index i = 0; i < slots_; ++i) {
        const Vec factor = factors_[i * J + j], *waiting = votes_.at((j * slots_ + i) * O);
        for (Index o = 0; o < O; ++o) sums_[j * O + o] += factor * waiting[o];
      }
    }
  }

 private:
  const Routing& r_;
  const Vec* probes_;
  Vec* sums_;
  const Index size_ = r_.parents * r_.out_dim;
  const Index slots_ = (2 + r_.num_probes) * size_ * sizeof(Vec) <= kFirstCacheBytes ? 1 : kGroup;
  const Scratch votes_{slots_ * size_}, factors_{slots_ * r_.parents};
  const Scratch dots_{r_.num_probes * kGroup * r_.parents};
};

// Writes the sums over one part of the children to out [parts, rows, J, O]:
//   probes    r.factors          the sums                     `saved`, unless it is null
//   none                         s under uniform couplings
//   (g)       any initial logits s                            c
//   (ds)      c, if `backward`   dg                           db
//   (g, ds)                      dg
void RouteSums(const Routing& r, bool backward, Index row_block, Index part, Index parts,
               float* out, float* saved) {
  constexpr Index kTilesInSubtotal = 8;  // Summing in two levels keeps rounding small.
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, size = J * O;
  const FactorLanes lanes(r, row_block);
  const Index rows = lanes.rows, row = lanes.row;
  const float* given = r.factors ? r.factors[0] : nullptr;
  const Scratch u(kChildTile * D), probes(r.num_probes * size), subtotal(size), sums(size);
  LoadProbes(r, row_block, probes.at(0));
  subtotal.Zero();
  sums.Zero();

  const auto weigh = [&](Index child, Vec* dots, Vec* factors) CAPS_INLINE {
    for (Index j = 0; j < J; ++j) {
      const Index at = lanes.At(child, j), ahead = lanes.At(child + 2, j);
      if (saved) PrefetchNear(saved, ahead);
      if (given) PrefetchNear(given, ahead);
      const Vec x = given ? LoadSome(given + at, rows) : Vec{};
      factors[j] = given && backward ? x : x + dots[j];
    }
    if (!given || !backward) Softmax(factors, J, r.leaky);
    if (backward) SoftmaxGrad(factors, dots + (r.num_probes - 1) * kGroup * J, J, false);
    for (Index j = 0; saved && j < J; ++j) StoreSome(saved + lanes.At(child, j), rows, factors[j]);
  };

  WeightedSums weighted(r, probes.at(0), subtotal.at(0));
  const auto [begin, end] = Share(r.children, part, parts);
  for (Index child = begin, tiles = 1; child < end; child += kChildTile, ++tiles) {
    const Index tile = std::min(kChildTile, end - child);
    ToLanes(r.u + (row * r.children + child) * D, r.children * D, rows, tile * D, u.at(0));
    if (r.num_probes == 0) {
      PrefetchChildren(r, {row, row + kLanes}, child + tile, kChildTile);
      AddVotes(r, child, tile, u.at(0), subtotal.at(0));
    }
    for (Index i = 0; r.num_probes && i < tile; i += weighted.slots()) {
      const Index count = std::min(weighted.slots(), tile - i);
      const Range some = {row + std::min<Index>(i, kLanes),
                          row + std::min<Index>(i + count, kLanes)};
      PrefetchChildren(r, some, child + tile, kChildTile);
      weighted.Add(child + i, count, u.at(i * D), weigh);
    }
    if (tiles % kTilesInSubtotal == 0) {
      for (Index n = 0; n < size; ++n) sums[n] += subtotal[n], subtotal[n] = Vec{};
    }
  }
  if (r.num_probes) weighted.Finish();
  const float scale = r.num_probes ? 1.0f : UniformCoupling(r);
  for (Index n = 0; n < size; ++n) sums[n] = scale * (sums[n] + subtotal[n]);
  FromLanes(sums.at(0), size, rows, size, out + (part * r.rows + row) * size);
}

// Recomputes factors [probe, kGroup, J] for `count` children: (db, c) for each pair (g, ds).
inline void RecomputeFactors(const Routing& r, Index child, Index count, const Vec* u,
                             const Vec* probes, Vec* factors) {
  const Index J = r.parents, paired = r.num_probes - 1;
  DotVotes(r, child, count, u, probes, paired, factors, [](auto&&...) {});
  for (Index k = 0; k < paired; k += 2) {
    for (Index i = 0; i < count; ++i) {
      Vec* logits = factors + (k * kGroup + i) * J;
      Softmax(logits, J, r.leaky);
      SoftmaxGrad(logits, logits + kGroup * J, J, r.fixed_couplings);
    }
  }
}

// dw [D] += u [D] times kLanes components of the votes' gradient, summed over the examples. The
// components are transposed first, so in dw the lanes run along them.
CAPS_INLINE inline void AddWeightGrad(const Vec* u, const Vec* dvotes, Index D, Vec* dw) {
  const float* scalars = reinterpret_cast<const float*>(u);
  Vec square[kLanes];
  CAPS_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = dvotes[k];
  Transpose(square);
  InBlocks<4>(0, D, [&](Index d0, auto height) CAPS_INLINE {
    constexpr int kHeight = decltype(height)::value;
    Vec sums[kHeight];
    CAPS_UNROLL for (int d = 0; d < kHeight; ++d) sums[d] = dw[d0 + d];
    CAPS_UNROLL for (int row = 0; row < kLanes; ++row) {
      CAPS_UNROLL for (int d = 0; d < kHeight; ++d) {
        sums[d] += scalars[(d0 + d) * kLanes + row] * square[row];
      }
    }
    CAPS_UNROLL for (int d = 0; d < kHeight; ++d) dw[d0 + d] = sums[d];
  });
}

// du [D] += a matrix [D, O] times the gradient of its vote [O].
CAPS_INLINE inline void AddChildGrad(const float* w, const Vec* dvote, Index D, Index O, Vec* du) {
  InBlocks<kRegisters / 2>(0, O, [&](Index o0, auto width) CAPS_INLINE {
    constexpr int kWidth = decltype(width)::value;
    Vec block[kWidth];
    CAPS_UNROLL for (int o = 0; o < kWidth; ++o) block[o] = dvote[o0 + o];
    InBlocks<kRegisters / 8>(0, D, [&](Index d0, auto height) CAPS_INLINE {
      constexpr int kHeight = decltype(height)::value;
      Vec sums[kHeight][2];
      CAPS_UNROLL for (int d = 0; d < kHeight; ++d) sums[d][0] = du[d0 + d], sums[d][1] = Vec{};
      CAPS_UNROLL for (int o = 0; o < kWidth; ++o) {
        CAPS_UNROLL for (int d = 0; d < kHeight; ++d) {
          sums[d][o % 2] += block[o] * w[(d0 + d) * O + o0 + o];
        }
      }
      CAPS_UNROLL for (int d = 0; d < kHeight; ++d) du[d0 + d] = sums[d][0] + sums[d][1];
    });
  });
}

// The gradients of u and w for a tile of child types. The probes are (g, ds) for each iteration
// after the first, and last the first iteration's ds. All but the last have their factors in
// r.factors, or else those are recomputed.
class TileGradients {
 public:
  TileGradients(const Routing& r, Index type_tile) : r_(r), type_(type_tile * kTypeTile) {
    dw_.Zero();
    dvotes_.Zero();
  }

  // Writes du for the children of one row block at one position, and adds their part of dw. `next`
  // is the row block and the position that come next.
  void Add(Index row_block, Index position, std::pair<Index, Index> next, float* du) {
    const FactorLanes lanes(r_, row_block), next_lanes(r_, next.first);
    const Index child = position * r_.types + type_, next_child = next.second * r_.types + type_;
    const Index offset = (lanes.row * r_.children + child) * D, stride = r_.children * D;
    if (std::exchange(row_block_, row_block) != row_block) LoadProbes(r_, row_block, probes_.at(0));
    ToLanes(r_.u + offset, stride, lanes.rows, tile_ * D, u_.at(0));
    du_.Zero();
    for (Index i = 0; !r_.factors && paired_ && i < tile_; i += kGroup) {
      RecomputeFactors(r_, type_ + i, Count(i), u_.at(i * D), probes_.at(0), OfGroup(i));
    }
    if (r_.factors_by_row) TransposeFactors(lanes, child);
    for (Index j0 = 0; j0 < J; j0 += band_) {
      const Index parents = std::min(band_, J - j0);
      for (Index i = 0; i < tile_; i += kGroup) {
        const Range next_rows = {next_lanes.row, next_lanes.row + kLanes};
        if (j0 == 0) PrefetchChildren(r_, next_rows, next_child + i, kGroup);
        for (Index j = j0; j < j0 + parents; ++j) {
          const Index ahead = next_lanes.At(next_child, j * tile_ + i);
          for (Index k = j; r_.factors_by_row && k < paired_; k += J) {
            PrefetchFactors(r_, r_.factors[k], next_rows, next_child + i, kGroup);
          }
          if (in_bands_) LoadFactors(lanes, child + i, j, Count(i), ahead);
          AddParent(i, j, dvotes_.at((j - j0) * O));
        }
        AddBand(i, j0 * O, parents * O);
      }
    }
    FromLanes(du_.at(0), stride, lanes.rows, tile_ * D, du + offset);
  }

  // Writes the tile's part of dw [T, J, D, O].
  void Write(float* dw) const {
    for (Index i = 0; i < tile_; ++i) {
      for (Index n = 0, count; n < J * O; n += count) {
        const Index j = n / O, o = n % O, lane = n % kLanes;
        const float* from = dw_.floats() + (n / kLanes * tile_ + i) * D * kLanes + lane;
        float* to = dw + ((type_ + i) * J + j) * D * O + o;
        count = std::min(O - o, kLanes - lane);
        for (Index d = 0; d < D; ++d)
          StoreSome(to + d * O, count, LoadSome(from + d * kLanes, count));
      }
    }
  }

 private:
  Index Count(Index i) const { return std::min<Index>(kGroup, tile_ - i); }

  // The factors [probe, kGroup, J] of the group that starts at child i, unless they are in bands.
  Vec* OfGroup(Index i) const { return factors_.at(i * paired_ * J); }

  // Moves the whole tile's factors from arrays [rows, children, J] into the lanes.
  void TransposeFactors(const FactorLanes& lanes, Index child) const {
    for (Index k = 0; k < paired_; ++k) {
      const float* from = r_.factors[k] + (lanes.row * r_.children + child) * J;
      for (Index i = 0; i < tile_; i += kGroup) {
        ToLanes(from + i * J, r_.children * J, lanes.rows, Count(i) * J,
                OfGroup(i) + k * kGroup * J);
      }
    }
  }

  // Loads factors [probe, kGroup] for one parent, and prefetches as many from `ahead` on.
  CAPS_INLINE void LoadFactors(const FactorLanes& lanes, Index child, Index j, Index count,
                               Index ahead) const {
    Vec* factors = factors_.at(0);
    for (Index k = 0; k < paired_; ++k) {
      const float* saved = r_.factors[k];
      for (Index i = 0; i < count; ++i) {
        factors[k * kGroup + i] = LoadSome(saved + lanes.At(child + i, j), lanes.rows);
        Prefetch(saved, ahead + i * lanes.stride, 1);
      }
    }
  }

  // Writes the gradient of a group's votes for one parent to `dvotes`, and adds their part of du.
  CAPS_INLINE void AddParent(Index first, Index j, Vec* dvotes) const {
    const Index count = Count(first), step = in_bands_ ? 1 : J, size = J * O, padded = padded_;
    const Vec* factors = in_bands_ ? factors_.at(0) : OfGroup(first) + j;
    const Vec *probes = probes_.at(j * O), *last = probes + paired_ * size;
    const float uniform = UniformCoupling(r_);
    Contract<kGroup, kRegisters / 8>(
        count, O, paired_, [=](Index i, Index k) { return factors[(k * kGroup + i) * step]; },
        [=](Index k, Index o) { return probes[k * size + o]; },
        [=](Index i, Index o, Vec sum) { dvotes[i * padded + o] = sum + uniform * last[o]; });
    for (Index i = 0; i < count; ++i) {
      const float* w = r_.w + ((type_ + first + i) * J + j) * D * O;
      AddChildGrad(w, dvotes + i * padded, D, O, du_.at((first + i) * D));
    }
  }

  // Adds a group's part of dw, for `count` of the J O components from `start` on.
  CAPS_INLINE void AddBand(Index first, Index start, Index count) const {
    for (Index n = 0; n < count; n += kLanes) {
      for (Index i = first; i < first + Count(first); ++i) {
        Vec* dw = dw_.at(((start + n) / kLanes * tile_ + i) * D);
        AddWeightGrad(u_.at(i * D), dvotes_.at((i - first) * padded_ + n), D, dw);
      }
    }
  }

  const Routing& r_;
  const Index type_, tile_ = std::min(kTypeTile, r_.types - type_);
  const Index J = r_.parents, D = r_.in_dim, O = r_.out_dim, paired_ = r_.num_probes - 1;
  // A band of parents has whole vectors of components. Its probes stay in cache for all the tile.
  const Index band_ = std::min(J, kLanes / std::gcd<Index>(O, kLanes));
  const Index padded_ = CeilDiv(band_ * O, kLanes) * kLanes;
  const Scratch u_{tile_ * D}, du_{tile_ * D}, probes_{r_.num_probes * J * O};
  const Scratch dvotes_{kGroup * padded_}, dw_{CeilDiv(J * O, kLanes) * tile_ * D};
  const bool in_bands_ = r_.factors && !r_.factors_by_row;
  const Scratch factors_{paired_ * (in_bands_ ? kGroup : kTypeTile * J)};
  Index row_block_ = -1;
};

// Computes du, and one part of dw [parts, T, J, D, O], for a tile of child types. A part is a range
// of the (row block, position) pairs that use these types.
void RouteInputGrads(const Routing& r, Index type_tile, Index part, Index parts, float* du,
                     float* dw) {
  TileGradients tile(r, type_tile);
  const Index positions = r.children / r.types;
  const auto [begin, end] = Share(CeilDiv(r.rows, kLanes) * positions, part, parts);
  for (Index n = begin; n < end; ++n) {
    tile.Add(n / positions, n % positions, {(n + 1) / positions, (n + 1) % positions}, du);
  }
  tile.Write(dw + part * r.types * r.parents * r.in_dim * r.out_dim);
}
