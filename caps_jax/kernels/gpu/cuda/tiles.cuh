// The products of kernels/passes.py on tensor cores (Ampere and later). No vote is formed:
//
//   V_ij . p_j      = u_i . (W_ij p_j)         `project`, and then a dot product in the thread
//   sum_i f_ij V_ij = sum_i (f_ij u_i) W_ij    one long product over the children and D
//
// A probe p [B, J, O] is a guide or a ds. A factor f [B / 16, J, I, 16] is a c or a db. A tile is
// 16 examples. NVRTC compiles each kernel for one layer, with these constants from passes.py:
//
//   B, I, D, O   padded with zeros to multiples of a block's examples, 8, 8 and 8
//   T, J         child i uses the matrices of type i % T
//   LEAKY        1 if a child may choose no parent
//   EXACT        three products in place of each one, which gives float32's accuracy

#include "floats.cuh"

#ifdef __CUDACC__  // The tests run this source on a CPU, with an `mma` of their own.
// c [16, 8] += a [16, 8] b [8, 8], across a warp. With g = lane / 4 and t = lane % 4, a thread has
// a at (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4); b at (t, g), (t + 4, g); and
// c at (g, 2 t), (g, 2 t + 1), (g + 8, 2 t), (g + 8, 2 t + 1).
__device__ inline void mma(float* c, float a0, float a1, float a2, float a3, float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)),
        "r"(__float_as_uint(a3)), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}
#endif

constexpr float kUniform = 1.0f / (J + LEAKY);  // every coupling of the first iteration

// A tensor core drops a float's last 13 bits. This factor first adds half a unit of the last bit
// that it keeps, on average, so sums are not biased. It costs less than `cvt.rna`, and keeps NaN.
constexpr float kRoundUp = EXACT ? 1 : 1 + 0.7213f / 2048;

// A float as the sum of two that a tensor core can take. Only EXACT reads `low`.
struct Split {
  float high, low;
};

// Returns factor * x, ready for a tensor core.
__device__ inline Split split(float x, float factor = 1) {
  x *= factor * kRoundUp;
  const float high = EXACT ? __uint_as_float(__float_as_uint(x) & 0xffffe000) : x;
  return {high, x - high};
}

__device__ inline void multiply(float* c, const Split* a, Split b0, Split b1) {
  if (EXACT) {
    mma(c, a[0].low, a[1].low, a[2].low, a[3].low, b0.high, b1.high);
    mma(c, a[0].high, a[1].high, a[2].high, a[3].high, b0.low, b1.low);
  }
  mma(c, a[0].high, a[1].high, a[2].high, a[3].high, b0.high, b1.high);
}

__device__ inline int lane_g() { return threadIdx.x % 32 / 4; }
__device__ inline int lane_t() { return threadIdx.x % 4; }

// Offsets into the children, the matrices, a probe and a factor.
__device__ inline long u_at(int b, int i, int d) { return (long(b) * I + i) * D + d; }
__device__ inline long w_at(int i, int j, int d) {
  return ((long(unsigned(i) % T) * J + j) * D + d) * O;
}
__device__ inline long p_at(int b, int j) { return (long(b) * J + j) * O; }
__device__ inline long f_at(int b, int i, int j) {
  return ((long(b >> 4) * J + j) * I + i) * 16 + (b & 15);
}

// Of a tile's 16 examples and 4 children, a thread has the examples 2 g and 2 g + 1 of child t.
// These are eight of that child's components, for both examples.
struct Children {
  Floats<8> row[2];
};

// One parent's probe for a tile's examples, as the left side of a product over O.
struct Probe {
  Split a[O / 8][4];

  __device__ void read(In p, int b, int j) {
    UNROLL for (int r = 0; r < 2; ++r) {
      auto x = load<O / 4>(p + p_at(b + 2 * lane_g() + r, j) + lane_t() * (O / 4));
      UNROLL for (int n = 0; n < O / 4; ++n) a[n / 2][n % 2 * 2 + r] = split(x[n]);
    }
  }
};

// Eight rows of the matrices from 4 children to one parent, as the right side of that product.
struct Matrices {
  Split b[4][O / 4];

  __device__ void read(In w, int i, int j, int d) {
    UNROLL for (int s = 0; s < 4; ++s) {
      const float* row = w + w_at(i + lane_g() / 2, j, d + 2 * s + lane_g() % 2);
      auto x = load<O / 4>(row + lane_t() * (O / 4));
      UNROLL for (int n = 0; n < O / 4; ++n) b[s][n] = split(x[n]);
    }
  }
};

// Returns W_ij p_j, laid out as the children are.
__device__ inline Children project(const Probe& p, const Matrices& w) {
  Children q;
  UNROLL for (int s = 0; s < 4; ++s) {
    float c[4] = {};
    UNROLL for (int k = 0; k < O / 8; ++k) multiply(c, p.a[k], w.b[s][2 * k], w.b[s][2 * k + 1]);
    UNROLL for (int n = 0; n < 4; ++n) q.row[n / 2][2 * s + n % 2] = c[n];
  }
  return q;
}

// Writes one row of a product with O columns, of which the thread has O / 4 in a run.
__device__ inline void store_row(float* at, const float (&c)[O / 8][4], int r, float scale = 1) {
  Floats<O / 4> x;
  UNROLL for (int n = 0; n < O / 4; ++n) x[n] = scale * c[n % (O / 8)][2 * r + n / (O / 8)];
  store(at + lane_t() * (O / 4), x);
}
