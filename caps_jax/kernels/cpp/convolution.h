// The three steps of a Toom-Cook convolution, whose matrices come from toom_cook.py. The
// transformed weights are over four times the size of the weights, so they are computed a panel at
// a time, in cache, and never stored.

constexpr int kBlockVectors = kChannels / kLanes;

// The non-zero entries of a row or column of a transform, as offsets into the array it applies to.
struct Term {
  float factor;
  Index offset;
};
using Terms = std::vector<Term>;

// Returns a list of terms for each row of the matrix, or for each column if `transposed`.
inline std::vector<Terms> Sparse(Matrix m, Index stride, bool transposed = false) {
  std::vector<Terms> lists(transposed ? m.columns : m.rows);
  for (Index i = 0; i < m.rows; ++i) {
    for (Index j = 0; j < m.columns; ++j) {
      const float factor = m.data[i * m.columns + j];
      if (factor != 0) lists[transposed ? j : i].push_back({factor, (transposed ? i : j) * stride});
    }
  }
  return lists;
}

// One block of channels: out = sum over terms of factor * in[offset].
CAPS_INLINE inline void Mix(const Terms& terms, const float* in, float* out) {
  const Term* term = terms.data();
  Contract<1, std::min(kBlockVectors, 8)>(
      1, kBlockVectors, terms.size(), [=](Index, Index k) { return term[k].factor; },
      [=](Index k, Index v) { return Load(in + term[k].offset + v * kLanes); },
      [=](Index, Index v, Vec sum) { Store(out + v * kLanes, sum); });
}

// c [m, kChannels] = a [m, depth] b [depth, kChannels], added to c if `add`. As each offset in c
// is written, prefetch(offset) can fetch the matching piece of the next call's operands.
template <Index kRowStride, Index kDepthStride, class Fetch>
inline void Matmul(Index m, Index depth, const float* a, const float* b, float* c, bool add,
                   Fetch prefetch) {
  Contract<6, kRegisters / 8>(
      m, kBlockVectors, depth,
      [=](Index i, Index k) { return a[i * kRowStride + k * kDepthStride]; },
      [=](Index k, Index v) { return Load(b + k * kChannels + v * kLanes); },
      [=](Index i, Index v, Vec sum) {
        float* to = c + i * kChannels + v * kLanes;
        Store(to, add ? sum + Load(to) : sum);
        prefetch(to - c);
      });
}

// out = rows * in * columns^T, for one block of channels of one tile.
void TransformTile(const Transform& t, Index tile, Index block, const float* in, float* out) {
  in += tile * t.in.tile + block * t.in.block;
  out += tile * t.out.tile + block * t.out.block;
  const Index height = t.rows.columns, width = t.columns.rows;
  const auto columns = Sparse(t.columns, t.in.column), rows = Sparse(t.rows, width * kChannels);
  const Scratch half(height * width * kBlockVectors);
  for (Index h = 0; h < height; ++h) {
    for (Index k = 0; k < t.columns.columns; ++k) {
      Prefetch(in, (h + 1) * t.in.row + k * t.in.column, kChannels);
    }
    for (Index q = 0; q < width; ++q) {
      Mix(columns[q], in + h * t.in.row, half.floats() + (h * width + q) * kChannels);
    }
  }
  for (Index q = 0; q < width; ++q) {
    for (Index p = 0; p < t.rows.rows; ++p) {
      Mix(rows[p], half.floats() + q * kChannels, out + p * t.out.row + q * t.out.column);
    }
  }
}

// Returns the offset of the [tiles, kChannels] matrix of one channel block and point (p, q).
inline Index AtPoint(const Product& s, Index block, Index p, Index q) {
  return ((block * s.rows.rows + p) * s.columns.rows + q) * s.tiles * kChannels;
}

// y = x times the weights [KH, KW, C, F], at one row of points and for one block of F.
void Multiply(const Product& s, Index p, Index out_block, const float* x, const float* w,
              float* y) {
  const Index KW = s.columns.columns, C = s.in_blocks * kChannels, F = s.out_blocks * kChannels;
  const Index next = s.tiles * kChannels;
  const Terms row = Sparse(s.rows, KW * C * F)[p];
  const auto columns = Sparse(s.columns, kChannels);
  const Scratch half(kChannels * KW * kBlockVectors), panel(kChannels * kBlockVectors);
  for (Index in_block = 0; in_block < s.in_blocks; ++in_block) {
    for (Index k = 0; k < KW; ++k) {
      const float* from = w + (k * C + in_block * kChannels) * F + out_block * kChannels;
      for (Index c = 0; c < kChannels; ++c) {
        for (const Term& term : row) Prefetch(from, term.offset + (c + 4) * F, kChannels);
        Mix(row, from + c * F, half.floats() + (c * KW + k) * kChannels);
      }
    }
    for (Index q = 0; q < s.columns.rows; ++q) {
      for (Index c = 0; c < kChannels; ++c) {
        Mix(columns[q], half.floats() + c * KW * kChannels, panel.floats() + c * kChannels);
      }
      const float* xs = x + AtPoint(s, in_block, p, q);
      float* ys = y + AtPoint(s, out_block, p, q);
      Matmul<kChannels, 1>(s.tiles, kChannels, xs, panel.floats(), ys, in_block > 0, [=](Index n) {
        Prefetch(xs, next + n, kLanes);
        Prefetch(ys, next + n, kLanes);
      });
    }
  }
}

// Computes the gradient of the weights [KH, KW, C, F], for one block of C and one of F.
void WeightGrad(const Product& s, Index in_block, Index out_block, const float* x, const float* dy,
                float* dw) {
  const Index P = s.rows.rows, Q = s.columns.rows, KH = s.rows.columns, KW = s.columns.columns;
  const Index C = s.in_blocks * kChannels, F = s.out_blocks * kChannels;
  constexpr Index kPanel = (kChannels + 1) * kChannels;  // padded, to spread panels over the cache
  constexpr Index kTilesInCache = 64;
  const auto columns = Sparse(s.columns, kPanel, true), rows = Sparse(s.rows, KW * kPanel, true);
  const Scratch panels(Q * kPanel / kLanes), half(P * KW * kPanel / kLanes);
  for (Index p = 0; p < P; ++p) {
    for (Index q = 0; q < Q; ++q) {
      for (Index n = 0; n < s.tiles; n += kTilesInCache) {
        const Index tiles = std::min(kTilesInCache, s.tiles - n);
        const float* xs = x + AtPoint(s, in_block, p, q) + n * kChannels;
        const float* dys = dy + AtPoint(s, out_block, p, q) + n * kChannels;
        const auto prefetch = [=](Index offset) {
          Prefetch(xs, tiles * kChannels + offset, kLanes);
          Prefetch(dys, tiles * kChannels + offset, kLanes);
        };
        Matmul<1, kChannels>(kChannels, tiles, xs, dys, panels.floats() + q * kPanel, n > 0,
                             prefetch);
      }
    }
    for (Index c = 0; c < kChannels; ++c) {
      for (Index k = 0; k < KW; ++k) {
        Mix(columns[k], panels.floats() + c * kChannels,
            half.floats() + (p * KW + k) * kPanel + c * kChannels);
      }
    }
  }
  dw += in_block * kChannels * F + out_block * kChannels;
  for (Index k = 0; k < KW; ++k) {
    for (Index c = 0; c < kChannels; ++c) {
      for (Index h = 0; h < KH; ++h) {
        Mix(rows[h], half.floats() + k * kPanel + c * kChannels, dw + ((h * KW + k) * C + c) * F);
      }
    }
  }
}
