// SIMD helpers. The including file sets kLanes, the floats in a vector, and kRegisters.

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

#define CAPS_INLINE __attribute__((always_inline))
#define CAPS_UNROLL _Pragma("GCC unroll 16")

CAPS_INLINE inline Vec Load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

CAPS_INLINE inline void Store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// These two access only the first `count` lanes. A load leaves zeros in the other lanes.
CAPS_INLINE inline Vec LoadSome(const float* from, int count) {
  if (count == kLanes) return Load(from);
#if CAPS_LANES == 16
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif CAPS_LANES == 8
  return _mm256_maskload_ps(from, (__m256i)(Bits{0, 1, 2, 3, 4, 5, 6, 7} < unsigned(count)));
#else
  return Vec{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

CAPS_INLINE inline void StoreSome(float* to, int count, Vec v) {
  if (count == kLanes) return Store(to, v);
#if CAPS_LANES == 16
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
  CAPS_UNROLL for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane < count) to[lane] = v[lane];
  }
#endif
}

CAPS_INLINE inline Vec Splat(float x) { return x - Vec{}; }

// Prefetches `count` floats into the L2 cache. They may lie past the end of the array.
CAPS_INLINE inline void Prefetch(const float* base, Index offset, Index count) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(base) + offset * sizeof(float);
  for (Index n = 0; n < count; n += 16) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + n * sizeof(float)), 0, 2);
  }
}

// Prefetches one line into the L1 cache.
CAPS_INLINE inline void PrefetchNear(const float* base, Index offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset * sizeof(float);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Uninitialised, aligned working memory.
class Scratch {
 public:
  explicit Scratch(Index vectors)
      : size_(vectors), data_(static_cast<Vec*>(Arena::Local().Take(size_ * sizeof(Vec)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { Arena::Local().GiveBack(data_); }

  Vec* at(Index i) const { return data_ + i; }
  Vec& operator[](Index i) const { return data_[i]; }
  float* floats() const { return reinterpret_cast<float*>(data_); }
  void Zero() const { std::memset(data_, 0, size_ * sizeof(Vec)); }

 private:
  Index size_;
  Vec* data_;
};

// Returns e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. NaN stays NaN.
CAPS_INLINE inline Vec Exp(Vec x) {
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves n in the lowest bits
  const Vec rounded = x * 1.44269504f + kRounder;
  const Vec n = rounded - kRounder;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln(2), in two parts
  Vec series = r * (1.0f / 5040) + 1.0f / 720;
  series = (series * r + 1.0f / 120) * r + 1.0f / 24;
  series = (series * r + 1.0f / 6) * r + 0.5f;
  series = (series * r + 1.0f) * r + 1.0f;
  const Vec power = (Vec)(((Bits)rounded + 127u) << 23);
  return x < -87.0f ? Vec{} : series * power;
}

// Interleaves half of a with the same half of b, from lane kFrom on.
template <int kFrom, int... kLane>
CAPS_INLINE inline Vec Zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

CAPS_INLINE inline void Transpose(Vec (&square)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  CAPS_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec next[kLanes];
    CAPS_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = Zip<0>(square[i], square[i + kLanes / 2], lanes);
      next[2 * i + 1] = Zip<kLanes / 2>(square[i], square[i + kLanes / 2], lanes);
    }
    CAPS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Calls body(offset, count) for each vector's worth of `size` floats. A full count is a constant.
template <class Body>
CAPS_INLINE inline void InVectors(Index size, Body body) {
  Index n = 0;
  for (; n + kLanes <= size; n += kLanes) body(n, kLanes);
  if (n < size) body(n, size - n);
}

// to[i][row] = from[row * stride + i]. Lanes past the last row are zero.
inline void ToLanes(const float* from, Index stride, Index rows, Index count, Vec* to) {
  InVectors(count, [=](Index i, Index some) CAPS_INLINE {
    Vec square[kLanes];
    CAPS_UNROLL for (int row = 0; row < kLanes; ++row) {
      square[row] = row < rows ? LoadSome(from + row * stride + i, some) : Vec{};
    }
    Transpose(square);
    CAPS_UNROLL for (int k = 0; k < kLanes; ++k) {
      if (k < some) to[i + k] = square[k];
    }
  });
}

// to[row * stride + i] = from[i][row].
inline void FromLanes(const Vec* from, Index stride, Index rows, Index count, float* to) {
  InVectors(count, [=](Index i, Index some) CAPS_INLINE {
    Vec square[kLanes];
    CAPS_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = k < some ? from[i + k] : Vec{};
    Transpose(square);
    CAPS_UNROLL for (int row = 0; row < kLanes; ++row) {
      if (row < rows) StoreSome(to + row * stride + i, some, square[row]);
    }
  });
}

// to[i] = the sum of from[i]'s lanes. Each round adds halves, and so merges two vectors into one.
inline void SumLanes(const Vec* from, Index count, float* to) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  for (Index i = 0; i < count; i += kLanes) {
    Vec sums[kLanes];
    CAPS_UNROLL for (int k = 0; k < kLanes; ++k) sums[k] = i + k < count ? from[i + k] : Vec{};
    CAPS_UNROLL for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
      CAPS_UNROLL for (int k = 0; k < kLanes >> round; ++k) {
        const Vec a = sums[k], b = sums[k + (kLanes >> round)];
        sums[k] = Zip<0>(a, b, lanes) + Zip<kLanes / 2>(a, b, lanes);
      }
    }
    StoreSome(to + i, std::min<Index>(kLanes, count - i), sums[0]);
  }
}

// Covers [begin, end) with blocks of kSize, then of half that, and so on. The size reaches
// `block` as a constant, so that loops over it unroll into registers.
template <int kSize, class Block>
CAPS_INLINE inline void InBlocks(Index begin, Index end, Block block) {
  for (; begin + kSize <= end; begin += kSize) block(begin, std::integral_constant<int, kSize>{});
  if constexpr (kSize > 1) InBlocks<(kSize + 1) / 2>(begin, end, block);
}

struct Nothing {
  CAPS_INLINE void operator()() const {}
};

// Prefetches one more cache line of a range at each call. A burst would stall the core.
struct Stream {
  const float* base;
  Index next, end, step;

  CAPS_INLINE void operator()() {
    if (next < end) Prefetch(base, std::exchange(next, next + step), 1);
  }
};

// Calls put(i, j, sum over k < depth of a(i, k) * b(k, j)) for i < m and j < n, with kM x kN sums
// in registers at a time. Either of a and b may return a float, which is then broadcast.
// `meanwhile` is called once for each k.
template <int kM, int kN, class A, class B, class Put, class Meanwhile = Nothing>
CAPS_INLINE inline void Contract(Index m, Index n, Index depth, A a, B b, Put put,
                                 Meanwhile&& meanwhile = {}) {
  InBlocks<kN>(0, n, [&](Index j0, auto width) CAPS_INLINE {
    InBlocks<kM>(0, m, [&](Index i0, auto height) CAPS_INLINE {
      constexpr int kHeight = decltype(height)::value, kWidth = decltype(width)::value;
      Vec sums[kHeight][kWidth];
      CAPS_UNROLL for (int i = 0; i < kHeight; ++i) {
        CAPS_UNROLL for (int j = 0; j < kWidth; ++j) sums[i][j] = Vec{};
      }
      for (Index k = 0; k < depth; ++k) {
        meanwhile();
        CAPS_UNROLL for (int i = 0; i < kHeight; ++i) {
          const auto left = a(i0 + i, k);
          CAPS_UNROLL for (int j = 0; j < kWidth; ++j) sums[i][j] += left * b(k, j0 + j);
        }
      }
      CAPS_UNROLL for (int i = 0; i < kHeight; ++i) {
        CAPS_UNROLL for (int j = 0; j < kWidth; ++j) put(i0 + i, j0 + j, sums[i][j]);
      }
    });
  });
}
