// Runs a CUDA kernel on a CPU, as an XLA handler with the attributes of XLA's own PTX call.
//
// Each thread of a block is a fiber. A warp's lanes take turns at each product, and a warp runs up
// to a barrier before the next warp starts. So a missing barrier gives a wrong result.

#include <dlfcn.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "cuda.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

Index threadIdx, blockIdx;

namespace {

constexpr int kMaxArguments = 40, kMaxThreads = 1024, kStackBytes = 1 << 17;

// A fiber is entered through its `start`. Later switches are jumps, which need no system call.
struct Fiber {
  ucontext_t start;
  void* resume[5];
  bool has_started, is_done;
  unsigned products;
};

// A product's operands. A lane may write the next product's before the others have read these.
struct Operands {
  float a[16][8], b[8][8];
} operands[2];

Fiber threads[kMaxThreads], scheduler;
void* kernel;
float* arguments[kMaxArguments];

[[gnu::noinline]] void Enter(Fiber* fiber) {
  if (fiber->has_started) __builtin_longjmp(fiber->resume, 1);
  setcontext(&fiber->start);
}

[[gnu::noinline]] void Switch(Fiber* from, Fiber* to) {
  from->has_started = true;
  if (!__builtin_setjmp(from->resume)) Enter(to);
}

// Runs the warp's next lane. After the last lane, that is `last`.
void YieldToNextLane(Fiber* last) {
  const unsigned self = threadIdx.x;
  Switch(&threads[self], self % 32 == 31 ? last : &threads[self + 1]);
  threadIdx.x = self;
}

// A function ignores further pointers after its own arguments.
template <size_t... N>
void CallKernel(std::index_sequence<N...>) {
  reinterpret_cast<void (*)(decltype(void(N), arguments[0] + 0)...)>(kernel)(arguments[N]...);
}

void RunThread(int index) {
  threadIdx.x = index;
  CallKernel(std::make_index_sequence<kMaxArguments>());
  threads[index].is_done = true;
  YieldToNextLane(&scheduler);
}

void RunBlock(int count) {
  static std::vector<char> stacks[kMaxThreads];
  for (int n = 0; n < count; ++n) {
    stacks[n].resize(kStackBytes);
    threads[n] = {};
    getcontext(&threads[n].start);
    threads[n].start.uc_stack = {stacks[n].data(), 0, kStackBytes};
    makecontext(&threads[n].start, reinterpret_cast<void (*)()>(RunThread), 1, n);
  }
  while (!threads[0].is_done) {
    for (int n = 0; n < count; n += 32) Switch(&scheduler, &threads[n]);
  }
}

// A tensor core drops a float's last 13 bits.
float ToTf32(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }

ffi::Error Launch(ffi::RemainingArgs inputs, ffi::RemainingRets results, ffi::Dictionary given) {
  static std::mutex one_launch_at_a_time;
  std::lock_guard lock(one_launch_at_a_time);
  auto text = [&](const char* key) { return std::string(*given.get<std::string_view>(key)); };
  auto size = [&](const char* key) { return unsigned(*given.get<int32_t>(key)); };

  const bool fits = size("block_x") <= kMaxThreads && size("grid_y") < 1 << 16;
  if (!fits || !size("grid_x") || inputs.size() + results.size() > kMaxArguments) {
    return ffi::Error::InvalidArgument("a GPU would refuse this launch");
  }
  kernel = dlsym(dlopen(text("kernel_data").c_str(), RTLD_NOW), text("name").c_str());
  if (!kernel) return ffi::Error::Internal(dlerror());

  float** argument = arguments;
  for (size_t n = 0; n < inputs.size(); ++n) {
    *argument++ = inputs.get<ffi::Buffer<ffi::F32>>(n)->typed_data();
  }
  for (size_t n = 0; n < results.size(); ++n) {
    auto result = *results.get<ffi::Buffer<ffi::F32>>(n);
    *argument++ = result->typed_data();
    std::fill_n(result->typed_data(), result->element_count(), NAN);  // It shows what is left out.
  }
  for (blockIdx.y = 0; blockIdx.y < size("grid_y"); ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < size("grid_x"); ++blockIdx.x) RunBlock(size("block_x"));
  }
  return ffi::Error::Success();
}

}  // namespace

void __syncthreads() { YieldToNextLane(&scheduler); }

// The fragments are laid out as the PTX manual gives them for mma.m16n8k8 with .tf32.
void mma(float* c, float a0, float a1, float a2, float a3, float b0, float b1) {
  auto& [a, b] = operands[threads[threadIdx.x].products++ % 2];
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  a[g][t] = ToTf32(a0), a[g + 8][t] = ToTf32(a1);
  a[g][t + 4] = ToTf32(a2), a[g + 8][t + 4] = ToTf32(a3);
  b[t][g] = ToTf32(b0), b[t + 4][g] = ToTf32(b1);
  YieldToNextLane(&threads[threadIdx.x / 32 * 32]);
  for (int n = 0; n < 4; ++n) {
    for (int k = 0; k < 8; ++k) c[n] += a[g + n / 2 * 8][k] * b[k][2 * t + n % 2];
  }
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(emulated_launch, Launch,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
