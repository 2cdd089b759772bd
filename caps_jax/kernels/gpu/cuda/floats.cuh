// What every kernel uses. WARPS is the number of warps in a block.

#define UNROLL _Pragma("unroll")
#define KERNEL extern "C" __global__ void __launch_bounds__(32 * WARPS)

using In = const float* __restrict__;
using Out = float* __restrict__;

// Adjacent floats, which are loaded and stored with the widest instructions that fit.
template <int N>
struct alignas(N % 4 == 0 ? 16 : N % 2 == 0 ? 8 : 4) Floats {
  float x[N];
  __device__ float& operator[](int n) { return x[n]; }
  __device__ float operator[](int n) const { return x[n]; }
};

template <int N>
__device__ Floats<N> load(const float* at) {
  return *reinterpret_cast<const Floats<N>*>(at);
}

template <int N>
__device__ void store(float* at, Floats<N> x) {
  *reinterpret_cast<Floats<N>*>(at) = x;
}
