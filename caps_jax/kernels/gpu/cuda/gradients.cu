// The gradients of the children and of the matrices, from dV_ij = sum_k f_k,ij p_k,j. tiles.cuh has
// the symbols. There are PAIRS factors, and one more probe, whose factor is uniform.
//
// Each factor is an argument of its own, which spares a copy of them all. FACTOR_ARGUMENTS declares
// those arguments and FACTORS lists them, each with a comma after it.

#include "tiles.cuh"

__device__ inline Floats<2> factor_of(const float* const* factors, int k, long at) {
  return k < PAIRS ? load<2>(factors[k] + at) : Floats<2>{{kUniform, kUniform}};
}

// A warp takes a tile of examples, 4 children, and eight of their components.
KERNEL children_grad(In w, In probes, FACTOR_ARGUMENTS Out du) {
  const float* const factors[] = {FACTORS nullptr};
  const long task = long(blockIdx.x) * WARPS + threadIdx.x / 32;
  if (task >= long(I / 4) * (D / 8) * (B / 16)) return;
  const int i = task % (I / 4) * 4;
  const int d = task / (I / 4) % (D / 8) * 8;
  const int b = task / (I / 4) / (D / 8) * 16;
  Children total = {};
  _Pragma("unroll 5") for (int j = 0; j < J; ++j) {
    Matrices matrices;
    matrices.read(w, i, j, d);
    UNROLL for (int k = 0; k <= PAIRS; ++k) {
      Probe p;
      p.read(probes + k * p_at(B, 0), b, j);
      Children q = project(p, matrices);
      auto f = factor_of(factors, k, f_at(b + 2 * lane_g(), i + lane_t(), j));
      UNROLL for (int n = 0; n < 16; ++n) total.row[n % 2][n / 2] += f[n % 2] * q.row[n % 2][n / 2];
    }
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    store(du + u_at(b + 2 * lane_g() + r, i + lane_t(), d), total.row[r]);
  }
}

// A warp takes eight rows of the matrices from 8 children to one parent, over SPAN examples.
// A thread has the examples 2 t and 2 t + 1 of child g. dw is [B / SPAN, I, J, D, O].
KERNEL weights_grad(In u, In probes, FACTOR_ARGUMENTS Out dw) {
  const float* const factors[] = {FACTORS nullptr};
  const long task = long(blockIdx.x) * WARPS + threadIdx.x / 32;
  if (task >= long(J) * (D / 8) * (I / 8)) return;
  const int j = task % J;
  const int d = task / J % (D / 8) * 8;
  const int i = task / J / (D / 8) * 8 + lane_g();
  const int first = blockIdx.y * SPAN;
  const int count = B % SPAN == 0 || B - first > SPAN ? SPAN : B - first;
  float total[4][O / 8][4] = {};
  _Pragma("unroll 8") for (int step = 0; step < count; step += 8) {
    const int b = first + step + 2 * lane_t();
    Children x = {{load<8>(u + u_at(b, i, d)), load<8>(u + u_at(b + 1, i, d))}};
    UNROLL for (int k = 0; k <= PAIRS; ++k) {
      auto f = factor_of(factors, k, f_at(b, i, j));
      Split right[2][O / 8];
      UNROLL for (int r = 0; r < 2; ++r) {
        auto p = load<O / 8>(probes + k * p_at(B, 0) + p_at(b + r, j) + lane_g() * (O / 8));
        UNROLL for (int n = 0; n < O / 8; ++n) right[r][n] = split(p[n]);
      }
      UNROLL for (int s = 0; s < 4; ++s) {
        Split a[4];
        UNROLL for (int n = 0; n < 4; ++n) a[n] = split(x.row[n / 2][2 * s + n % 2], f[n / 2]);
        UNROLL for (int n = 0; n < O / 8; ++n) multiply(total[s][n], a, right[0][n], right[1][n]);
      }
    }
  }
  UNROLL for (int k = 0; k < 8; ++k) {
    float* row = dw + (((long(blockIdx.y) * I + i) * J + j) * D + d + k) * O;
    store_row(row, total[k / 2], k % 2);
  }
}
