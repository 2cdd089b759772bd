// A routing pass as attention: each parent has a query, and the softmax runs over the parents. The
// keys are stored votes, which differ between parents, or in the projected form the children.
// Dot products run along the lanes, and their results have a child in each lane.

// dots [J, kLanes] = the products of `count` keys with the queries, not yet summed across lanes.
inline void DotKeys(const Attention& a, const float* keys, Index count, const float* queries,
                    Vec* dots, Stream& ahead) {
  Stream stream = ahead;
  const Index J = a.parents, E = a.size, stride = a.KeyStride(), whole = E / kLanes;
  const auto sweep = [&](Index first, Index depth, auto load) CAPS_INLINE {
    const float *key = keys + first * kLanes, *query = queries + first * kLanes;
    const auto put = [=](Index j, Index i, Vec dot) {
      dots[j * kLanes + i] = first ? dots[j * kLanes + i] + dot : dot;
    };
    if (a.shared_keys) {
      return Contract<4, kRegisters / 8>(
          J, count, depth, [=](Index j, Index k) { return load(query + j * E + k * kLanes); },
          [=](Index k, Index i) { return load(key + i * stride + k * kLanes); }, put, stream);
    }
    for (Index j = 0; j < J; ++j) {
      Contract<1, 8>(
          1, count, depth, [=](Index, Index k) { return load(query + j * E + k * kLanes); },
          [&](Index k, Index i) CAPS_INLINE {
            stream();
            return load(key + i * stride + j * E + k * kLanes);
          },
          [=](Index, Index i, Vec dot) { put(j, i, dot); });
    }
  };
  const int rest = E % kLanes;
  if (whole) sweep(0, whole, [=](const float* x) { return Load(x); });
  if (rest) sweep(whole, 1, [=](const float* x) { return LoadSome(x, rest); });
  ahead = stream;
}

// sums [J, vectors] += `count` keys, weighted by factors [J, kLanes].
inline void AddKeys(const Attention& a, const float* keys, Index count, const float* factors,
                    Vec* sums, Stream stream) {
  const Index J = a.parents, E = a.size, stride = a.KeyStride(), vectors = CeilDiv(E, kLanes);
  const auto sweep = [&](Index first, Index width, auto load) CAPS_INLINE {
    if (a.shared_keys) {
      return Contract<4, kRegisters / 8>(
          J, width, count, [=](Index j, Index i) { return factors[j * kLanes + i]; },
          [=](Index i, Index v) { return load(keys + i * stride + (first + v) * kLanes); },
          [=](Index j, Index v, Vec sum) { sums[j * vectors + first + v] += sum; }, stream);
    }
    for (Index v = first; v < first + width; ++v) {
      Contract<1, 8>(
          1, J, count, [](Index, Index) { return 1.0f; },
          [&](Index i, Index j) CAPS_INLINE {
            stream();
            return factors[j * kLanes + i] * load(keys + i * stride + j * E + v * kLanes);
          },
          [=](Index, Index j, Vec sum) { sums[j * vectors + v] += sum; });
    }
  };
  const int rest = E % kLanes;
  sweep(0, E / kLanes, [=](const float* x) { return Load(x); });
  if (rest) sweep(E / kLanes, 1, [=](const float* x) { return LoadSome(x, rest); });
}

// For a range of (row, type) pairs and one part of the positions, computes the factors [rows, T, J,
// P] and the keys' weighted sums [parts, rows, T, J, size]. The factors are the couplings c or, in
// a backward pass, the logits' gradient db.
void Attend(const Attention& a, Range pairs, Index part, Index parts, float* factors, float* out) {
  const Index J = a.parents, P = a.positions, E = a.size, vectors = CeilDiv(E, kLanes);
  const Index blocks = CeilDiv(P, kLanes), stride = a.KeyStride();
  const Scratch dots(J * kLanes), block(J), agreement(J), sums(J * vectors);
  dots.Zero();
  for (Index pair = pairs.begin; pair < pairs.end; ++pair) {
    const float* first_key = a.keys + pair / a.types * P * stride + pair % a.types * E;
    sums.Zero();
    for (Index n = blocks * part / parts; n < blocks * (part + 1) / parts; ++n) {
      const Index position = n * kLanes, count = std::min<Index>(kLanes, P - position);
      const Index at = pair * J * P + position;
      const float* keys = first_key + position * stride;
      const Index following = a.types == 1 ? kLanes : 0;  // Otherwise keys are not adjacent.
      Stream ahead{keys, count * stride, (count + following) * stride,
                   a.shared_keys ? 16 : kLanes / 2};
      DotKeys(a, keys, count, a.queries + pair * J * E, dots.at(0), ahead);
      SumLanes(dots.at(0), J * kLanes, (a.backward ? agreement : block).floats());
      if (a.backward) {
        for (Index j = 0; j < J; ++j) block[j] = LoadSome(a.given + at + j * P, count);
        SoftmaxGrad(block.at(0), agreement.at(0), J, false);
      } else {
        for (Index j = 0; a.given && j < J; ++j) block[j] += LoadSome(a.given + at + j * P, count);
        Softmax(block.at(0), J, a.leaky);
      }
      for (Index j = 0; j < J; ++j) StoreSome(factors + at + j * P, count, block[j]);
      AddKeys(a, keys, count, block.floats(), sums.at(0), ahead);
    }
    float* to = out + (part * a.rows * a.types + pair) * J * E;
    for (Index j = 0; j < J; ++j) {
      InVectors(E, [&](Index e, Index n) CAPS_INLINE {
        StoreSome(to + j * E + e, n, sums[j * vectors + e / kLanes]);
      });
    }
  }
}

// out [size] = the sum of x [positions, size]. A pass under uniform couplings needs no more.
void SumPositions(const float* x, Index positions, Index size, float* out) {
  constexpr Index kTogether = 8;
  for (Index first = 0; first < positions; first += kTogether, x += kTogether * size) {
    const Index count = std::min(kTogether, positions - first);
    InVectors(size, [=](Index e, Index n) CAPS_INLINE {
      Prefetch(x, kTogether * (size + e), kTogether * kLanes);
      Vec sum{};
      for (Index p = 0; p < count; ++p) sum += LoadSome(x + p * size + e, n);
      StoreSome(out + e, n, sum + (first ? LoadSome(out + e, n) : Vec{}));
    });
  }
}

// Computes the votes' gradient for some children of one row.
void AddTerms(const VotesGrad& g, Index row, Range children, float* dvotes) {
  const Index I = g.children, J = g.parents, O = g.size;
  const float* const* operands = g.operands;
  InBlocks<8>(children.begin, children.end, [=](Index first, auto count) CAPS_INLINE {
    for (Index j = 0; j < J; ++j) {
      const Index factors = (row * J + j) * I + first, probe = (row * J + j) * O;
      float* to = dvotes + ((row * I + first) * J + j) * O;
      InVectors(O, [=](Index o, Index n) CAPS_INLINE {
        Contract<decltype(count)::value, 1>(
            count, 1, g.terms, [=](Index i, Index k) { return operands[2 * k][factors + i]; },
            [=](Index k, Index) { return LoadSome(operands[2 * k + 1] + probe + o, n); },
            [=](Index i, Index, Vec sum) { StoreSome(to + i * J * O + o, n, sum); });
      });
    }
  });
}
