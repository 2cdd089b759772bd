// The projected form for small children, with one example in each SIMD lane as in routing.h.
// It computes no votes: the matrices multiply the probes, once for all positions of a type:
//   q_j = W_j probe_j      logits_ij = u_i . q_j      z_j = sum_i factor_ij u_i      s_j = z_j W_j

constexpr Index kChunk = 12;  // The number of positions that are processed together.
constexpr int kColumns = kRegisters / 8;

// The rows of u to prefetch, at consecutive positions.
struct Chunk {
  const Routing& r;
  Index start, rows, width;

  CAPS_INLINE void Fetch(Index position) const {
    for (Index row = 0; row < rows; ++row) {
      Prefetch(r.u, start + (row * r.children + position * r.types) * r.in_dim, width);
    }
  }
};

// The children that a task moves into the lanes together: enough types to fill a cache line, at one
// span of the positions.
struct Strip {
  Index type, types, begin, end;

  Strip(const Routing& r, Index tile, Index span, Index spans)
      : type(tile * r.TypesInLine()),
        types(std::min(r.TypesInLine(), r.types - type)),
        begin(r.children / r.types * span / spans),
        end(r.children / r.types * (span + 1) / spans) {}

  // Calls move(offset in u, offset in the lanes, floats) for each contiguous piece of children.
  template <class Move>
  CAPS_INLINE void InPieces(const Routing& r, Index row_block, Index position, Index count,
                            Move move) const {
    const Index width = types * r.in_dim, together = types == r.types ? count : 1;
    for (Index p = 0; p < count; p += together) {
      const Index child = row_block * kLanes * r.children + (position + p) * r.types + type;
      move(child * r.in_dim, p * width, together * width);
    }
  }

  // Loads `count` positions into u [count, types, D].
  void Load(const Routing& r, Index row_block, Index position, Index count, Vec* u) const {
    const Index rows = RowsInBlock(r, row_block), stride = r.children * r.in_dim;
    InPieces(r, row_block, position, count, [&](Index from, Index to, Index size) {
      ToLanes(r.u + from, stride, rows, size, u + to);
    });
  }

  // Returns the rows of the next chunk to prefetch during type t. The next chunk has the same types
  // at later positions or, at the end of the span, the next types at its start.
  Chunk Ahead(const Routing& r, Index row_block, Index position, Index count, Index t) const {
    const Index child = position + count < end ? (position + count) * r.types + type
                                               : begin * r.types + type + types;
    const Range rows = Share(kLanes, t, types);
    return {r, ((row_block * kLanes + rows.begin) * r.children + child) * r.in_dim,
            rows.end - rows.begin, types * r.in_dim};
  }
};

// q [count, J, D] = a type's matrices times probes [count, J, O].
inline void Project(const Routing& r, Index type, const Vec* probes, Index count, Vec* q) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim;
  for (Index j = 0; j < J; ++j) {
    const float* w = Weights(r, type) + j * D * O;
    Contract<8, kRegisters / 16>(
        D, count, O, [=](Index d, Index o) { return w[d * O + o]; },
        [=](Index o, Index k) { return probes[(k * J + j) * O + o]; },
        [=](Index d, Index k, Vec sum) { q[(k * J + j) * D + d] = sum; });
  }
}

// dots [count, N] = children that lie `stride` apart, times q [N, D].
inline void DotChildren(const Vec* u, Index stride, Index count, Index D, const Vec* q, Index N,
                        Vec* dots) {
  Contract<5, kColumns>(
      N, count, D, [=](Index n, Index d) { return q[n * D + d]; },
      [=](Index d, Index p) { return u[p * stride + d]; },
      [=](Index n, Index p, Vec dot) { dots[p * N + n] = dot; });
}

// Fills factors [count, probes, J] like Weigh in routing.h, and prefetches `ahead` meanwhile.
inline void WeighProjected(const Routing& r, const Vec* u, Index stride, Index count, const Vec* q,
                           Index num_probes, Vec* factors, const Chunk& ahead) {
  const Index J = r.parents, D = r.in_dim, N = num_probes * J;
  DotChildren(u, stride, count, D, q, N, factors);
  for (Index k = 0; k < num_probes; k += 2) {
    InBlocks<4>(0, count, [&](Index first, auto together) CAPS_INLINE {
      Vec* logits = factors + first * N + k * J;
      Softmax<decltype(together)::value>(logits, J, r.leaky, N);
      for (Index p = 0; p < together; ++p, logits += N) {
        if (k + 1 < num_probes) SoftmaxGrad(logits, logits + J, J, r.fixed_couplings);
        if (k == 0) ahead.Fetch(first + p);
      }
    });
  }
}

// z [N, D] += `count` children, each weighted by the first N entries of its row of factors.
inline void AddChildren(const Vec* u, Index stride, Index count, Index D, const Vec* factors,
                        Index row, Index N, Vec* z) {
  Contract<5, kColumns>(
      N, D, count, [=](Index n, Index p) { return factors[p * row + n]; },
      [=](Index p, Index d) { return u[p * stride + d]; },
      [=](Index n, Index d, Vec sum) { z[n * D + d] += sum; });
}

// total [width] += the `count` positions of u, under uniform couplings.
inline void AddUniform(const Routing& r, const Vec* u, Index width, Index count, Vec* total) {
  const float coupling = UniformCoupling(r);
  Contract<1, 8>(
      1, width, count, [=](Index, Index) { return coupling; },
      [=](Index p, Index n) { return u[p * width + n]; },
      [=](Index, Index n, Vec sum) { total[n] += sum; });
}

// Like RouteSums in routing.h. A part is a range of the strips.
void ProjectedSums(const Routing& r, Index row_block, Index part, Index parts, Index spans,
                   float* out) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, K = r.num_probes, most = r.TypesInLine();
  const Index N = K ? J : 1;  // Under uniform couplings, all parents have the same z.
  const Scratch u(kChunk * most * D), probes(K * J * O), q(most * K * J * D), z(most * N * D);
  const Scratch factors(kChunk * K * J), sums(J * O);
  LoadProbes(r, row_block, probes.at(0));
  sums.Zero();
  const Index strips = CeilDiv(r.types, most) * spans;
  for (Index n = strips * part / parts; n < strips * (part + 1) / parts; ++n) {
    const Strip s(r, n / spans, n % spans, spans);
    const Index width = s.types * D;
    for (Index t = 0; t < s.types; ++t) {
      Project(r, s.type + t, probes.at(0), K, q.at(t * K * J * D));
    }
    z.Zero();
    for (Index position = s.begin; position < s.end; position += kChunk) {
      const Index count = std::min(kChunk, s.end - position);
      s.Load(r, row_block, position, count, u.at(0));
      if (K == 0) AddUniform(r, u.at(0), width, count, z.at(0));
      for (Index t = 0; K && t < s.types; ++t) {
        WeighProjected(r, u.at(t * D), width, count, q.at(t * K * J * D), K, factors.at(0),
                       s.Ahead(r, row_block, position, count, t));
        AddChildren(u.at(t * D), width, count, D, factors.at(0), K * J, J, z.at(t * J * D));
      }
    }
    for (Index t = 0; t < s.types; ++t) {
      for (Index j = 0; j < J; ++j) {
        const float* w = Weights(r, s.type + t) + j * D * O;
        InBlocks<kRegisters / 2>(0, O, [&](Index o0, auto size) CAPS_INLINE {
          constexpr int kWidth = decltype(size)::value;
          Vec sum[kWidth] = {};
          AddVote(z.at((t * N + (K ? j : 0)) * D), w + o0, D, O, sum);
          CAPS_UNROLL for (int o = 0; o < kWidth; ++o) sums[j * O + o0 + o] += sum[o];
        });
      }
    }
  }
  FromLanes(sums.at(0), J * O, RowsInBlock(r, row_block), J * O,
            out + (part * r.rows + row_block * kLanes) * J * O);
}

// Like RouteInputGrads, for one tile of types. A part is a range of (row block, span) pairs.
void ProjectedInputGrads(const Routing& r, Index tile, Index part, Index parts, Index spans,
                         float* du_out, float* dw_out) {
  const Index J = r.parents, D = r.in_dim, O = r.out_dim, K = r.num_probes, most = r.TypesInLine();
  const Index N = (K - 1) * J, size = J * D * O;
  const Scratch u(kChunk * most * D), du(kChunk * most * D), probes(K * J * O);
  const Scratch q(most * K * J * D), z(most * N * D), total(most * D), dtotal(most * D);
  const Scratch factors(kChunk * N), lanes(kLanes * O), block(O);
  const Strip types(r, tile, 0, 1);
  dw_out += (part * r.types + types.type) * size;
  std::fill_n(dw_out, types.types * size, 0.0f);
  const Index pairs = CeilDiv(r.rows, kLanes) * spans, begin = pairs * part / parts;
  for (Index pair = begin; pair < pairs * (part + 1) / parts; ++pair) {
    const Strip s(r, tile, pair % spans, spans);
    const Index row_block = pair / spans, width = s.types * D;
    if (pair == begin || pair % spans == 0) {
      LoadProbes(r, row_block, probes.at(0));
      dtotal.Zero();
      for (Index t = 0; t < s.types; ++t) {
        Project(r, s.type + t, probes.at(0), K, q.at(t * K * J * D));
        AddUniform(r, q.at((t * K * J + N) * D), D, J, dtotal.at(t * D));
      }
    }
    z.Zero();
    total.Zero();
    for (Index position = s.begin; position < s.end; position += kChunk) {
      const Index count = std::min(kChunk, s.end - position);
      s.Load(r, row_block, position, count, u.at(0));
      AddUniform(r, u.at(0), width, count, total.at(0));
      for (Index t = 0; t < s.types; ++t) {
        const Vec *queries = q.at(t * K * J * D), *weights = factors.at(0);
        const Vec* base = dtotal.at(t * D);
        Vec* to = du.at(t * D);
        WeighProjected(r, u.at(t * D), width, count, queries, K - 1, factors.at(0),
                       s.Ahead(r, row_block, position, count, t));
        AddChildren(u.at(t * D), width, count, D, weights, N, N, z.at(t * N * D));
        Contract<4, kColumns>(
            count, D, N, [=](Index p, Index n) { return weights[p * N + n]; },
            [=](Index n, Index d) { return queries[n * D + d]; },
            [=](Index p, Index d, Vec sum) { to[p * width + d] = sum + base[d]; });
      }
      s.InPieces(r, row_block, position, count, [&](Index to, Index from, Index floats) {
        FromLanes(du.at(from), r.children * D, RowsInBlock(r, row_block), floats, du_out + to);
      });
    }
    for (Index t = 0; t < s.types; ++t) {
      for (Index j = 0; j < J; ++j) {
        for (Index d0 = 0; d0 < D; d0 += kLanes) {
          const Index count = std::min<Index>(kLanes, D - d0);
          const Vec *sums = z.at((t * N + j) * D + d0), *uniform = total.at(t * D + d0);
          const Vec *probe = probes.at(j * O), *first = probes.at((N + j) * O);
          Vec* products = lanes.at(0);
          Contract<4, kColumns>(
              count, O, K - 1, [=](Index d, Index k) { return sums[k * J * D + d]; },
              [=](Index k, Index o) { return probe[k * J * O + o]; },
              [=](Index d, Index o, Vec sum) {
                products[d * O + o] = sum + uniform[d] * first[o];
              });
          SumLanes(products, count * O, block.floats());
          float* dw = dw_out + t * size + (j * D + d0) * O;
          InVectors(count * O, [&](Index n, Index some) CAPS_INLINE {
            StoreSome(dw + n, some, LoadSome(dw + n, some) + LoadSome(block.floats() + n, some));
          });
        }
      }
    }
  }
}
