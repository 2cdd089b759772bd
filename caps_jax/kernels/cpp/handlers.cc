// The kernels as XLA FFI handlers: reads the sizes, picks the instruction set, and spreads the
// tasks over XLA's thread pool. The Python callers have checked that the shapes agree.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace caps {
namespace {

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::ResultBuffer<ffi::F32>;

const Kernels* Widest(int max_lanes) {
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  if (avx2 && avx512 && max_lanes >= 16) return &kAvx512;
  if (avx2 && max_lanes >= 8) return &kAvx2;
#endif
  return &kBaseline;
}

std::atomic<const Kernels*> active{Widest(16)};

std::atomic<Index> calls{0};

// Routing is several calls in quick succession, and waking a thread can take longer than a small
// one. So a thread stays awake for a moment before it sleeps.
template <class Done>
void Linger(Done done) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!done() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// Runs task(a, b) for a < outer and b < inner. The caller works too and waits only for tasks that
// have begun, so this cannot deadlock when the caller is itself a thread of a busy pool.
ffi::Error RunTasks(ffi::ThreadPool& pool, Index outer, Index inner,
                    const std::function<void(Index, Index)>& task) {
  struct Progress {
    std::atomic<Index> begun{0}, ended{0};
    std::atomic<bool> out_of_memory{false};
    std::mutex mutex;
    std::condition_variable all_ended;
  };
  const Index count = outer * inner;
  const auto progress = std::make_shared<Progress>();  // A late helper may outlive this call.
  const auto work = [progress, count, inner, task = &task] {
    for (Index n; (n = progress->begun++) < count;) {
      try {
        (*task)(n / inner, n % inner);
      } catch (const std::bad_alloc&) {
        progress->out_of_memory = true;
      }
      if (++progress->ended == count) {
        const std::lock_guard<std::mutex> lock(progress->mutex);
        progress->all_ended.notify_one();
      }
    }
  };
  const auto help = [work, call = count > 1 ? ++calls : 0] {
    work();
    Linger([call] { return calls != call; });
  };
  for (Index n = std::min(count, pool.num_threads()); n > 1; --n) pool.Schedule([help] { help(); });
  work();
  Linger([&] { return progress->ended == count; });
  std::unique_lock<std::mutex> lock(progress->mutex);
  progress->all_ended.wait(lock, [&] { return progress->ended == count; });
  if (!progress->out_of_memory) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "caps_jax's CPU kernel ran out of memory");
}

Routing AsRouting(In u, In w, In probes, bool leaky, bool fixed_couplings = false) {
  const auto us = u.dimensions(), ws = w.dimensions();
  return {us[0], us[1], ws[0], ws[1], ws[2], ws[3], probes.dimensions()[0],
          leaky, fixed_couplings, u.typed_data(), w.typed_data(), probes.typed_data()};
}

ffi::Error RouteSums(ffi::ThreadPool pool, In u, In w, In probes, bool leaky, Out sums) {
  const Kernels* kernels = active;
  const Routing r = AsRouting(u, w, probes, leaky);
  const Index parts = sums->dimensions()[0];
  // Neighbouring tasks use the same weights, which then stay in cache.
  return RunTasks(pool, parts, CeilDiv(r.rows, kernels->lanes), [&](Index part, Index row_block) {
    kernels->route_sums(r, row_block, part, parts, sums->typed_data());
  });
}

ffi::Error RouteInputGrads(ffi::ThreadPool pool, In u, In w, In probes, bool leaky,
                           bool fixed_couplings, Out du, Out dw) {
  const Kernels* kernels = active;
  const Routing r = AsRouting(u, w, probes, leaky, fixed_couplings);
  const Index parts = dw->dimensions()[0];
  return RunTasks(pool, parts, CeilDiv(r.types, kChildTile), [&](Index part, Index type_tile) {
    kernels->route_input_grads(r, type_tile, part, parts, du->typed_data(), dw->typed_data());
  });
}

ffi::Error StoreVotes(ffi::ThreadPool pool, In u, In w, In no_probes, Out votes) {
  const Kernels* kernels = active;
  const Routing r = AsRouting(u, w, no_probes, false);
  return RunTasks(pool, 1, CeilDiv(r.children, kChildTile), [&](Index, Index tile) {
    kernels->store_votes(r, tile, votes->typed_data());
  });
}

ffi::Error StoredSums(ffi::ThreadPool pool, In u, In w, In probes, In votes, bool leaky, Out sums) {
  const Kernels* kernels = active;
  const Routing r = AsRouting(u, w, probes, leaky);
  const Index parts = sums->dimensions()[0];
  return RunTasks(pool, parts, r.rows, [&](Index part, Index row) {
    kernels->stored_sums(r, votes.typed_data(), row, part, parts, sums->typed_data());
  });
}

ffi::Error StoredInputGrads(ffi::ThreadPool pool, In u, In w, In probes, In votes, bool leaky,
                            bool fixed_couplings, Out du, Out dw) {
  const Kernels* kernels = active;
  const Routing r = AsRouting(u, w, probes, leaky, fixed_couplings);
  return RunTasks(pool, 1, CeilDiv(r.children, kChildTile), [&](Index, Index tile) {
    kernels->stored_input_grads(r, votes.typed_data(), tile, du->typed_data(), dw->typed_data());
  });
}

Matrix AsMatrix(In m) { return {m.typed_data(), m.dimensions()[0], m.dimensions()[1]}; }

// An array of four axes is [tile, row, column, channel]; one of five is at the points.
Strides StridesOf(ffi::Span<const int64_t> size) {
  if (size.size() == 4) return {size[1] * size[2] * size[3], kChannels, size[2] * size[3], size[3]};
  const Index point = size[3] * kChannels;
  return {kChannels, size[1] * size[2] * point, size[2] * point, point};
}

ffi::Error ConvTransform(ffi::ThreadPool pool, In in, In rows, In columns, Out out) {
  const Kernels* kernels = active;
  const Transform t{AsMatrix(rows), AsMatrix(columns), StridesOf(in.dimensions()),
                    StridesOf(out->dimensions())};
  const auto points = in.dimensions().size() == 5 ? in.dimensions() : out->dimensions();
  return RunTasks(pool, points[0], points[3], [&](Index block, Index tile) {
    kernels->transform(t, tile, block, in.typed_data(), out->typed_data());
  });
}

ffi::Error ConvMultiply(ffi::ThreadPool pool, In x, In w, In rows, In columns, Out y) {
  const Kernels* kernels = active;
  const Product s{AsMatrix(rows), AsMatrix(columns), x.dimensions()[3], x.dimensions()[0],
                  y->dimensions()[0]};
  return RunTasks(pool, s.out_blocks, s.rows.rows, [&](Index out_block, Index point) {
    kernels->multiply(s, point, out_block, x.typed_data(), w.typed_data(), y->typed_data());
  });
}

ffi::Error ConvWeightGrad(ffi::ThreadPool pool, In x, In dy, In rows, In columns, Out dw) {
  const Kernels* kernels = active;
  const Product s{AsMatrix(rows), AsMatrix(columns), x.dimensions()[3], x.dimensions()[0],
                  dy.dimensions()[0]};
  return RunTasks(pool, s.in_blocks, s.out_blocks, [&](Index in_block, Index out_block) {
    kernels->weight_grad(s, in_block, out_block, x.typed_data(), dy.typed_data(), dw->typed_data());
  });
}

Poses AsPoses(In u, In w, In offsets) {
  const auto ws = w.dimensions();
  return {u.dimensions()[2], ws[0], ws[1], u.typed_data(), w.typed_data(), offsets.typed_data()};
}

ffi::Error EmMoments(ffi::ThreadPool pool, In u, In w, In offsets, In weights, In centre, Out first,
                     Out second) {
  const Kernels* kernels = active;
  const Poses p = AsPoses(u, w, offsets);
  return RunTasks(pool, 1, CeilDiv(p.rows, kernels->lanes), [&](Index, Index row_block) {
    kernels->moments(p, row_block, weights.typed_data(), centre.typed_data(), first->typed_data(),
                     second->typed_data());
  });
}

ffi::Error EmScores(ffi::ThreadPool pool, In u, In w, In offsets, In centre, In linear, In square,
                    Out scores) {
  const Kernels* kernels = active;
  const Poses p = AsPoses(u, w, offsets);
  return RunTasks(pool, 1, CeilDiv(p.rows, kernels->lanes), [&](Index, Index row_block) {
    kernels->scores(p, row_block, centre.typed_data(), linear.typed_data(), square.typed_data(),
                    scores->typed_data());
  });
}

ffi::Error EmGrads(ffi::ThreadPool pool, In u, In w, In offsets, In weights, In slope, In intercept,
                   Out du, Out dw) {
  const Kernels* kernels = active;
  const Poses p = AsPoses(u, w, offsets);
  return RunTasks(pool, 1, CeilDiv(p.children, kPoseTile), [&](Index, Index tile) {
    kernels->pose_grads(p, tile, weights.typed_data(), slope.typed_data(), intercept.typed_data(),
                        du->typed_data(), dw->typed_data());
  });
}

auto ThreeInputs() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<In>().Arg<In>().Arg<In>(); }
auto FiveInputs() { return ThreeInputs().Arg<In>().Arg<In>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_route_sums, RouteSums,
                              ThreeInputs().Attr<bool>("leaky").Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_route_input_grads, RouteInputGrads,
                              ThreeInputs().Attr<bool>("leaky").Attr<bool>("fixed_couplings")
                                  .Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_store_votes, StoreVotes, ThreeInputs().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_stored_sums, StoredSums,
                              ThreeInputs().Arg<In>().Attr<bool>("leaky").Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_stored_input_grads, StoredInputGrads,
                              ThreeInputs().Arg<In>().Attr<bool>("leaky")
                                  .Attr<bool>("fixed_couplings").Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_conv_transform, ConvTransform, ThreeInputs().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_conv_multiply, ConvMultiply, ThreeInputs().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_conv_weight_grad, ConvWeightGrad,
                              ThreeInputs().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_em_moments, EmMoments, FiveInputs().Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_em_scores, EmScores, FiveInputs().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_em_grads, EmGrads, FiveInputs().Arg<In>().Ret<In>().Ret<In>());

// The float32 lanes in a vector of the kernels in use.
extern "C" int caps_lanes() { return active.load()->lanes; }

// Switches to the widest kernels that this CPU runs, up to a limit, so that tests reach them all.
extern "C" void caps_limit_lanes(int max_lanes) { active = Widest(max_lanes); }

#pragma GCC visibility pop

}  // namespace caps
