// The squash of capsules.py, or with GRADIENT its gradient. XLA's own takes three launches.
// There are CAPSULES capsules of SIZE numbers, and a thread takes one.

#include "floats.cuh"

#if GRADIENT
KERNEL squash(In sums, In dv, Out out) {
#else
KERNEL squash(In sums, Out out) {
  const float* dv = nullptr;
#endif
  const long at = (long(blockIdx.x) * 32 * WARPS + threadIdx.x) * SIZE;
  if (at >= long(CAPSULES) * SIZE) return;
  auto s = load<SIZE>(sums + at);
  auto tangent = GRADIENT ? load<SIZE>(dv + at) : Floats<SIZE>{};

  // Dividing by the largest component keeps the squares in range.
  float scale = 0, norm = 0, along = 0;
  UNROLL for (int n = 0; n < SIZE; ++n) scale = fmaxf(scale, fabsf(s[n]));
  scale = fminf(scale, 0x1p124f);
  const float shrink = scale < 0x1p-126f ? 0 : 1 / scale;
  UNROLL for (int n = 0; n < SIZE; ++n) {
    s[n] *= shrink;
    norm += s[n] * s[n];
  }
  norm = sqrtf(norm);

  const float unit = norm == 0 ? 0 : 1 / norm;
  const float length = scale * norm;
  const float m = length < 1 ? length : 1 / length;
  const float large = 1 / (1 + m * m), small = m * m * large;
  UNROLL for (int n = 0; n < SIZE; ++n) {
    s[n] *= unit;
    along += s[n] * tangent[n];
  }
  UNROLL for (int n = 0; n < SIZE; ++n) {
    const float radial = s[n] * along;
    s[n] = GRADIENT ? m * large * (tangent[n] - radial + 2 * (length < 1 ? large : small) * radial)
                    : s[n] * (length < 1 ? small : large);
  }
  store(out + at, s);
}
