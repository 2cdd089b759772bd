// One pass over the children. tiles.cuh has the symbols. A block takes M tiles of examples and
// CHUNK children, a multiple of 4, and each of its warps takes a parent at a time.
//
//   PASS    0 for uniform couplings, 1 for a guide's couplings, and 2 for a guide's gradient.
//           3 gives only the dot products with the probe, and 4 only the sums under a given factor.
//   GIVEN   1 if there is a `given` factor: the initial logits, or in pass 2 the couplings

#include "tiles.cuh"

constexpr int kRows = 16 * M;

// A block's children in shared memory, in the order in which its warps read them.
struct Staged {
  Floats<4> x[M][CHUNK / 4][D / 8][4][32];

  __device__ void fill(In u, int b, int i, int count) {
    UNROLL for (int n = threadIdx.x; n < kRows * CHUNK * D / 4; n += 32 * WARPS) {
      int row = n / (CHUNK * D / 4), child = n / (D / 4) % CHUNK, d = n % (D / 4) * 4;
      if (child < count)
        x[row / 16][child / 4][d / 8][row % 2 * 2 + d / 4 % 2][row % 16 / 2 * 4 + child % 4] =
            load<4>(u + u_at(b + row, i + child, d));
    }
  }

  __device__ Children read(int tile, int child, int d) const {
    Children u;
    UNROLL for (int k = 0; k < 4; ++k) {
      auto part = x[tile][child / 4][d / 8][k][threadIdx.x % 32];
      UNROLL for (int n = 0; n < 4; ++n) u.row[k / 2][k % 2 * 4 + n] = part[n];
    }
    return u;
  }
};

// Turns one child's dot products into its couplings, or into their logits' gradient.
__device__ inline void normalize(float* f, const float* given, long at) {
  float x[J], total = 0;
  UNROLL for (int j = 0; j < J; ++j) x[j] = f[at + j * I * 16L];
  if (PASS == 2) {
    UNROLL for (int j = 0; j < J; ++j) total += given[at + j * I * 16L] * x[j];
    UNROLL for (int j = 0; j < J; ++j) {
      f[at + j * I * 16L] = given[at + j * I * 16L] * (x[j] - total);
    }
    return;
  }
  if (GIVEN) UNROLL for (int j = 0; j < J; ++j) x[j] += given[at + j * I * 16L];
  float shift = LEAKY ? 0 : x[0];
  UNROLL for (int j = 0; j < J; ++j) shift = fmaxf(shift, x[j]);
  UNROLL for (int j = 0; j < J; ++j) total += x[j] = expf(x[j] - shift);
  total = 1 / (total + (LEAKY ? expf(-shift) : 0));
  UNROLL for (int j = 0; j < J; ++j) f[at + j * I * 16L] = x[j] * total;
}

// Each chunk of children writes `sums` [B, J, O] of its own. `f` is the factor that is saved.
#if !PASS
KERNEL route_pass(In u, In w, Out sums) {
  float *probe = nullptr, *given = nullptr, *f = nullptr;
#elif PASS == 3
KERNEL route_pass(In u, In w, In probe, float* f) {
  float *given = nullptr, *sums = nullptr;
#elif PASS == 4
KERNEL route_pass(In u, In w, In given, Out sums) {
  float *probe = nullptr, *f = nullptr;
#elif !GIVEN
KERNEL route_pass(In u, In w, In probe, Out sums, float* f) {
  float* given = nullptr;
#else
KERNEL route_pass(In u, In w, In probe, In given, Out sums, float* f) {
#endif
  __shared__ Staged staged;
  const int first_row = blockIdx.x * kRows, first = blockIdx.y * CHUNK;
  const int count = I % CHUNK == 0 || I - first > CHUNK ? CHUNK : I - first;
  staged.fill(u, first_row, first, count);
  __syncthreads();

  if (PASS && PASS != 4) {
    // Each vote's dot product with the probe goes into f.
    for (int j = threadIdx.x / 32; j < J; j += WARPS) {
      const int b = first_row;
      Probe p[M];
      UNROLL for (int m = 0; m < M; ++m) p[m].read(probe, b + 16 * m, j);
      _Pragma("unroll 3") for (int i = 0; i < count; i += 4) {
        Floats<2> dots[M] = {};
        for (int d = 0; d < D; d += 8) {
          Matrices matrices;
          matrices.read(w, first + i, j, d);
          UNROLL for (int m = 0; m < M; ++m) {
            Children q = project(p[m], matrices), x = staged.read(m, i, d);
            UNROLL for (int n = 0; n < 16; ++n) {
              dots[m][n % 2] += q.row[n % 2][n / 2] * x.row[n % 2][n / 2];
            }
          }
        }
        UNROLL for (int m = 0; m < M; ++m) {
          store(f + f_at(b + 16 * m + 2 * lane_g(), first + i + lane_t(), j), dots[m]);
        }
      }
    }
    if (PASS == 3) return;
    __syncthreads();
    for (int n = threadIdx.x; n < kRows * count; n += 32 * WARPS) {
      const int b = first_row + n / (16 * count) * 16 + n % 16;
      normalize(f, given, f_at(b, first + n / 16 % count, 0));
    }
    __syncthreads();
  }

  // The votes are summed under f, or under the given factor.
  const float* weights = PASS == 4 ? given : f;
  for (int j = threadIdx.x / 32; j < J; j += WARPS) {
    const int b = first_row + 2 * lane_g();
    float total[M][O / 8][4] = {};
    _Pragma("unroll 3") for (int i = 0; i < count; i += 4) {
      Floats<2> factor[M];
      UNROLL for (int m = 0; m < M; ++m) {
        factor[m] =
            PASS ? load<2>(weights + f_at(b + 16 * m, first + i + lane_t(), j)) : Floats<2>{{1, 1}};
      }
      for (int d = 0; d < D; d += 8) {
        Split right[8][O / 8];
        UNROLL for (int k = 0; k < 8; ++k) {
          auto x = load<O / 8>(w + w_at(first + i + lane_t(), j, d + k) + lane_g() * (O / 8));
          UNROLL for (int n = 0; n < O / 8; ++n) right[k][n] = split(x[n]);
        }
        UNROLL for (int m = 0; m < M; ++m) {
          Children x = staged.read(m, i, d);
          UNROLL for (int k = 0; k < 8; k += 2) {
            Split a[4];
            UNROLL for (int n = 0; n < 4; ++n) {
              a[n] = split(x.row[n % 2][k + n / 2], factor[m][n % 2]);
            }
            UNROLL for (int n = 0; n < O / 8; ++n) {
              multiply(total[m][n], a, right[k][n], right[k + 1][n]);
            }
          }
        }
      }
    }
    UNROLL for (int m = 0; m < M; ++m) {
      UNROLL for (int r = 0; r < 2; ++r) {
        float* row = sums + blockIdx.y * p_at(B, 0) + p_at(b + 16 * m + r, j);
        store_row(row, total[m], r, PASS ? 1 : kUniform);
      }
    }
  }
}
