// A 3x3 convolution of stride 1 by Winograd's algorithm F(4x4, 3x3), which takes 36 products for a
// tile of 4x4 outputs in place of 144. It is Toom-Cook's algorithm, as in convolution.h. But here
// the transformed filter is small, so a few tiles go through all three steps while in the cache.

constexpr int kTileInputs = 6, kTileOutputs = 4, kTaps = 3;

// The points are 0, a, -a, b, -b and infinity. These round less than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
// Lagrange's weight of a point is 1 over the product of its distances from the other finite ones.
constexpr float kAt0 = 1 / (kA2 * kB2), kAtA = 0.5f / kA2 / (kA2 - kB2);
constexpr float kAtB = 0.5f / kB2 / (kB2 - kA2);

// Each matrix has a row for each point, as those of convolution/toom_cook.py have.
constexpr float kOfInputs[kTileInputs][kTileInputs] = {
    {kA2 * kB2, 0, -kA2 - kB2, 0, 1, 0}, {0, -kA * kB2, -kB2, kA, 1, 0},
    {0, kA * kB2, -kB2, -kA, 1, 0},      {0, -kB * kA2, -kA2, kB, 1, 0},
    {0, kB * kA2, -kA2, -kB, 1, 0},      {0, kA2 * kB2, 0, -kA2 - kB2, 0, 1}};
constexpr float kOfTaps[kTileInputs][kTaps] = {
    {kAt0, 0, 0},                  {kAtA, kAtA * kA, kAtA * kA2},  {kAtA, -kAtA * kA, kAtA * kA2},
    {kAtB, kAtB * kB, kAtB * kB2}, {kAtB, -kAtB * kB, kAtB * kB2}, {0, 0, 1}};
constexpr float kOfOutputs[kTileInputs][kTileOutputs] = {
    {1, 0, 0, 0},           {1, kA, kA2, kA * kA2},   {1, -kA, kA2, -kA * kA2},
    {1, kB, kB2, kB * kB2}, {1, -kB, kB2, -kB * kB2}, {0, 0, 0, 1}};

// Calls put(i, j, sum over k and l of matrix(i, k) matrix(j, l) get(k, l)). The loops unroll, so
// the zeros of a constant matrix cost nothing.
template <int kOut, int kIn, class Entry, class Get, class Put>
CAPS_INLINE inline void OnBothAxes(Entry matrix, Get get, Put put) {
  const auto dot = [=](int i, const Vec* values) CAPS_INLINE {
    Vec sum = Splat(-0.0f);  // Unlike 0, the compiler may leave this out of a sum.
    CAPS_UNROLL for (int k = 0; k < kIn; ++k) {
      if (matrix(i, k) != 0) sum += matrix(i, k) * values[k];
    }
    return sum;
  };
  Vec half[kOut][kIn];
  for (int l = 0; l < kIn; ++l) {
    Vec column[kIn];
    CAPS_UNROLL for (int k = 0; k < kIn; ++k) column[k] = get(k, l);
    CAPS_UNROLL for (int i = 0; i < kOut; ++i) half[i][l] = dot(i, column);
  }
  for (int i = 0; i < kOut; ++i) {
    CAPS_UNROLL for (int j = 0; j < kOut; ++j) put(i, j, dot(j, half[i]));
  }
}

// to[point * stride] = the square of values get(k, l), evaluated at the points.
template <const auto& kMatrix, class Get>
CAPS_INLINE inline void Evaluate(Get get, Index stride, Vec* to) {
  OnBothAxes<kTileInputs, std::size(kMatrix[0])>(
      [](int i, int k) CAPS_INLINE { return kMatrix[i][k]; }, get,
      [=](int i, int j, Vec value) CAPS_INLINE { to[(i * kTileInputs + j) * stride] = value; });
}

// The transpose of Evaluate.
template <const auto& kMatrix, class Put>
CAPS_INLINE inline void Interpolate(const Vec* from, Index stride, Put put) {
  OnBothAxes<std::size(kMatrix[0]), kTileInputs>(
      [](int i, int k) CAPS_INLINE { return kMatrix[k][i]; },
      [=](int k, int l) CAPS_INLINE { return from[(k * kTileInputs + l) * stride]; }, put);
}

// A tile's window in an array of images. It may reach past the edges.
class Window {
 public:
  Window(const Winograd& c, const Images& images, Index tile, Index top = 0, Index left = 0)
      : images_(images),
        row_(tile / c.TilesAcross() % c.TilesDown() * kTileOutputs - top),
        column_(tile % c.TilesAcross() * kTileOutputs - left),
        first_row_(tile / c.TilesAcross() / c.TilesDown() * images.height + row_) {}

  CAPS_INLINE bool Has(int i, int j) const {
    return size_t(row_ + i) < size_t(images_.height) && size_t(column_ + j) < size_t(images_.width);
  }

  CAPS_INLINE Index Offset(int i, int j) const {
    return ((first_row_ + i) * images_.width + column_ + j) * images_.channels;
  }

 private:
  const Images images_;
  const Index row_, column_, first_row_;
};

// Some channels of up to kTilesAtOnce tiles at the points, as [tile, point, vector].
struct AtPoints {
  explicit AtPoints(Range some) : channels(some) {}

  // Fills one tile from a window of `data`, with zeros past the edges.
  template <const auto& kMatrix>
  void Fill(Index tile, const Window window, const float* data) const {
    InVectors(count, [&](Index first, Index some) CAPS_INLINE {
      const float* from = data + channels.begin + first;
      const auto get = [&](int i, int j) CAPS_INLINE {
        return window.Has(i, j) ? LoadSome(from + window.Offset(i, j), some) : Vec{};
      };
      Evaluate<kMatrix>(get, vectors, at(tile, 0) + first / kLanes);
    });
  }

  CAPS_INLINE Vec* at(Index tile, Index point) const {
    return values.at(tile * stride + point * vectors);
  }

  const Range channels;
  const Index count = channels.end - channels.begin, vectors = CeilDiv(count, kLanes);
  const Index stride = kPoints * vectors + 1;  // An odd stride spreads tiles over the cache's sets.
  const Scratch values{kTilesAtOnce * stride};
};

// Evaluates some input channels of w [3, 3, C, F] at the points. The result is [point, C, F], with
// F padded to a multiple of 16, which is LANES in cpu/lanes.py.
void WinogradFilter(const Winograd& c, Range channels, const float* w, float* at_points) {
  const Index C = c.x.channels, F = c.y.channels, padded = CeilDiv(F, 16) * 16;
  Vec values[kPoints];
  for (Index channel = channels.begin; channel < channels.end; ++channel) {
    InVectors(F, [&](Index f, Index some) CAPS_INLINE {
      const auto tap = [&](int i, int j) CAPS_INLINE {
        return LoadSome(w + ((i * kTaps + j) * C + channel) * F + f, some);
      };
      Evaluate<kOfTaps>(tap, 1, values);
      float* to = at_points + channel * padded + f;
      for (Index p = 0; p < kPoints; ++p) Store(to + p * C * padded, values[p]);
    });
  }
}

// Computes the tiles of y from `first` on, up to kTilesAtOnce. WinogradFilter has made the filter.
void WinogradTiles(const Winograd& c, Index first, const float* x, const float* filter, float* y) {
  const Index C = c.x.channels, F = c.y.channels, padded = CeilDiv(F, 16) * 16;
  const Index count = std::min(kTilesAtOnce, c.Tiles() - first);
  const AtPoints inputs({0, C}), products({0, F});
  for (Index n = 0; n < count; ++n) {
    inputs.Fill<kOfInputs>(n, Window(c, c.x, first + n, c.top, c.left), x);
  }
  for (Index p = 0; p < kPoints; ++p) {
    const float* left = reinterpret_cast<const float*>(inputs.at(0, p));
    const float* right = filter + p * C * padded;
    const Index left_stride = inputs.stride * kLanes, out_stride = products.stride;
    Vec* out = products.at(0, p);
    Contract<TileHeight(kPanelVectors), kPanelVectors>(
        count, products.vectors, C, [=](Index n, Index k) { return left[n * left_stride + k]; },
        [=](Index k, Index v) { return Load(right + k * padded + v * kLanes); },
        [=](Index n, Index v, Vec sum) { out[n * out_stride + v] = sum; },
        Stream{right, C * padded, 2 * C * padded, 16});  // the next point's filter
  }
  for (Index n = 0; n < count; ++n) {
    const Window window(c, c.y, first + n);
    InVectors(F, [&](Index f, Index some) CAPS_INLINE {
      const auto put = [&](int i, int j, Vec value) CAPS_INLINE {
        if (window.Has(i, j)) StoreSome(y + window.Offset(i, j) + f, some, value);
      };
      Interpolate<kOfOutputs>(products.at(n, 0) + f / kLanes, products.vectors, put);
    });
  }
}

// Computes what some tiles add to a block of channels and features of dw [3, 3, C, F].
void WinogradWeightGrad(const Winograd& c, Range tiles, Range channels, Range features,
                        const float* x, const float* dy, float* dw) {
  const AtPoints inputs(channels), outputs(features);
  const Index vectors = outputs.vectors, stride = inputs.count * vectors + 1;
  const Scratch sums(kPoints * stride);  // [point, channel, vector]
  sums.Zero();
  for (Index first = tiles.begin; first < tiles.end; first += kTilesAtOnce) {
    const Index count = std::min(kTilesAtOnce, tiles.end - first);
    for (Index n = 0; n < count; ++n) {
      inputs.Fill<kOfInputs>(n, Window(c, c.x, first + n, c.top, c.left), x);
      outputs.Fill<kOfOutputs>(n, Window(c, c.y, first + n), dy);
    }
    for (Index p = 0; p < kPoints; ++p) {
      const float* left = reinterpret_cast<const float*>(inputs.at(0, p));
      const Index left_stride = inputs.stride * kLanes, right_stride = outputs.stride;
      const Vec* right = outputs.at(0, p);
      Vec* out = sums.at(p * stride);
      Contract<TileHeight(kPanelVectors), kPanelVectors>(
          inputs.count, vectors, count, [=](Index k, Index n) { return left[n * left_stride + k]; },
          [=](Index n, Index v) { return right[n * right_stride + v]; },
          [=](Index k, Index v, Vec sum) { out[k * vectors + v] += sum; });
    }
  }
  const Index C = c.x.channels, F = c.y.channels;
  for (Index k = 0; k < inputs.count; ++k) {
    InVectors(outputs.count, [&](Index f, Index some) CAPS_INLINE {
      float* to = dw + (channels.begin + k) * F + features.begin + f;
      const auto put = [&](int i, int j, Vec value) CAPS_INLINE {
        StoreSome(to + (i * kTaps + j) * C * F, some, value);
      };
      Interpolate<kOfTaps>(sums.at(k * vectors + f / kLanes), stride, put);
    });
  }
}
