// The stored form for a few examples, which would leave the SIMD lanes of routing.h mostly empty.
// Here each lane holds a child with its own matrices. Reading the weights dominates the cost, so
// the votes are computed once and stored, as [rows, padded children / kLanes, J, O, kLanes].

// Returns the offset of the votes of the kLanes children that start at `child`.
inline Index StoredAt(const Routing& r, Index row, Index child) {
  return (row * CeilDiv(r.children, kChildTile) * kChildTile + child) * r.parents * r.out_dim;
}

// Stores the votes of one tile of children.
void StoreVotes(const Routing& r, Index tile, float* votes) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, size = J * O;
  const Scratch by_child(size), lanes(size);  // by_child is [kLanes, size] floats.
  for (Index child = tile * kChildTile; child < (tile + 1) * kChildTile; child += kLanes) {
    const Index count = std::clamp<Index>(r.children - child, 0, kLanes);
    for (Index row = 0; row < r.rows; ++row) {
      for (Index i = 0; i < count; ++i) {
        const float* u = r.u + (row * r.children + child + i) * D;
        const float* w = r.w + (child + i) * size * D;
        float* to = by_child.floats() + i * size;
        InVectors(O, [=](Index o, Index n) CAPS_INLINE {
          Contract<1, 8>(
              1, J, D, [=](Index, Index d) { return u[d]; },
              [=](Index d, Index j) { return LoadSome(w + (j * D + d) * O + o, n); },
              [=](Index, Index j, Vec vote) { StoreSome(to + j * O + o, n, vote); });
        });
      }
      ToLanes(by_child.floats(), size, count, size, lanes.at(0));
      std::memcpy(votes + StoredAt(r, row, child), lanes.at(0), size * sizeof(Vec));
    }
  }
}

// Fills factors [probe, J] for kLanes children, like Weigh in routing.h.
inline void WeighStored(const Routing& r, Index row, const float* votes, Index num_probes,
                        Vec* factors) {
  const Index J = r.parents, O = r.out_dim;
  for (Index k = 0; k < num_probes; ++k) {
    const float* probe = r.probes + (k * r.rows + row) * J * O;
    Contract<1, 8>(
        1, J, O, [](Index, Index) { return 1.0f; },
        [=](Index o, Index j) { return Load(votes + (j * O + o) * kLanes) * probe[j * O + o]; },
        [=](Index, Index j, Vec dot) { factors[k * J + j] = dot; });
    if (k % 2 == 0) Softmax(factors + k * J, J, r.leaky);
    if (k % 2 == 1) SoftmaxGrad(factors + (k - 1) * J, factors + k * J, J, r.fixed_couplings);
  }
}

// Like RouteSums in routing.h, for one row.
void StoredSums(const Routing& r, const float* stored, Index row, Index part, Index parts,
                float* out) {
  const Index J = r.parents, O = r.out_dim, blocks = CeilDiv(r.children, kLanes);
  const Scratch factors(std::max<Index>(r.num_probes, 1) * J), sums(J * O);
  sums.Zero();
  std::fill_n(factors.at(0), J, Splat(UniformCoupling(r)));
  for (Index block = blocks * part / parts; block < blocks * (part + 1) / parts; ++block) {
    const float* votes = stored + StoredAt(r, row, block * kLanes);
    WeighStored(r, row, votes, r.num_probes, factors.at(0));
    for (Index j = 0; j < J; ++j) {
      const Vec factor = factors[j];
      for (Index n = j * O; n < (j + 1) * O; ++n) sums[n] += factor * Load(votes + n * kLanes);
    }
  }
  SumLanes(sums.at(0), J * O, out + (part * r.rows + row) * J * O);
}

// Computes du and dw for one tile of children, with the probes of RouteInputGrads in routing.h.
void StoredInputGrads(const Routing& r, const float* stored, Index tile, float* du, float* dw) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, size = J * O, paired = r.num_probes - 1;
  const Scratch factors(r.num_probes * J), lanes(size), by_child(r.rows * size), du_lanes(D);
  std::fill_n(factors.at(paired * J), J, Splat(UniformCoupling(r)));
  const Index end = std::min(r.children, (tile + 1) * kChildTile);
  for (Index child = tile * kChildTile; child < end; child += kLanes) {
    const Index count = std::min<Index>(kLanes, end - child);
    for (Index row = 0; row < r.rows; ++row) {
      WeighStored(r, row, stored + StoredAt(r, row, child), paired, factors.at(0));
      for (Index j = 0; j < J; ++j) {
        Contract<1, 8>(
            1, O, r.num_probes, [&](Index, Index k) { return factors[k * J + j]; },
            [&](Index k, Index o) { return r.probes[(k * r.rows + row) * size + j * O + o]; },
            [&](Index, Index o, Vec sum) { lanes[j * O + o] = sum; });
      }
      FromLanes(lanes.at(0), r.rows * size, count, size, by_child.floats() + row * size);
    }
    for (Index i = child; i < child + count; ++i) {
      const float* dvotes = by_child.floats() + (i - child) * r.rows * size;  // [rows, J, O]
      const float *w = r.w + i * size * D, *u = r.u + i * D;
      for (Index row = 0; row < r.rows; ++row) {
        du_lanes.Zero();
        InVectors(O, [&](Index o, Index n) CAPS_INLINE {
          Contract<1, 8>(
              1, D, J, [=](Index, Index j) { return LoadSome(dvotes + row * size + j * O + o, n); },
              [=](Index j, Index d) { return LoadSome(w + (j * D + d) * O + o, n); },
              [&](Index, Index d, Vec sum) { du_lanes[d] += sum; });
        });
        SumLanes(du_lanes.at(0), D, du + (row * r.children + i) * D);
      }
      const Index rows = r.rows, stride = r.children * D;
      for (Index j = 0; j < J; ++j) {
        float* to = dw + (i * J + j) * D * O;
        InVectors(O, [=](Index o, Index n) CAPS_INLINE {
          Contract<1, 8>(
              1, D, rows,
              [=](Index, Index row) { return LoadSome(dvotes + row * size + j * O + o, n); },
              [=](Index row, Index d) { return u[row * stride + d]; },
              [=](Index, Index d, Vec sum) { StoreSome(to + d * O + o, n, sum); });
        });
      }
    }
  }
}
