// What the kernels use of CUDA, for a compiler of plain C++. device.cc runs them.

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct Index {
  unsigned x, y;
};
extern Index threadIdx, blockIdx;

void __syncthreads();
void mma(float* c, float a0, float a1, float a2, float a3, float b0, float b1);

extern "C" {
float expf(float) noexcept;
float fabsf(float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float sqrtf(float) noexcept;
}

inline unsigned __float_as_uint(float x) {
  unsigned bits;
  __builtin_memcpy(&bits, &x, 4);
  return bits;
}

inline float __uint_as_float(unsigned bits) {
  float x;
  __builtin_memcpy(&x, &bits, 4);
  return x;
}
