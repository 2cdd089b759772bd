// The XLA FFI handlers. Each reads the sizes, and spreads the tasks over XLA's thread pool.
// The Python callers have checked that the shapes agree.
#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include <sys/mman.h>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace caps {
namespace {

namespace ffi = xla::ffi;
using In = ffi::Buffer<ffi::F32>;
using Out = ffi::ResultBuffer<ffi::F32>;

#include "tasks.h"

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

const Kernels* kernels = Widest(16);

Routing AsRouting(In u, In w, In probes, bool leaky, bool fixed_couplings = false) {
  const auto us = u.dimensions(), ws = w.dimensions();
  return {us[0], us[1], ws[0], ws[1], ws[2], ws[3], probes.dimensions()[0],
          leaky, fixed_couplings, u.typed_data(), w.typed_data(), probes.typed_data()};
}

// Counts the multiplications that compute all the votes, including those in empty lanes.
Index Multiplications(const Routing& r) {
  return CeilDiv(r.rows, 16) * 16 * r.children * r.parents * r.in_dim * r.out_dim;
}

// XLA allocates a large result anew for each call, and faulting its small pages in can take longer
// than computing it. So this asks for huge pages, as NumPy does, and returns the result's data.
float* WithHugePages(Out& result) {
  float* data = result->typed_data();
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data), end = start + result->size_bytes();
  const uintptr_t first = start / kPage * kPage, last = (end + kPage - 1) / kPage * kPage;
  if (end - start >= kPage / 2)
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
  return data;
}

std::vector<const float*> DataOf(ffi::RemainingArgs arrays) {
  std::vector<const float*> data;
  for (size_t n = 0; n < arrays.size(); ++n) data.push_back(arrays.get<In>(n)->typed_data());
  return data;
}

// `saved` is empty unless the factors are wanted.
ffi::Error RouteSums(ffi::ThreadPool pool, In u, In w, In probes, ffi::RemainingArgs factors,
                     bool leaky, bool backward, Out sums, Out saved) {
  Routing r = AsRouting(u, w, probes, leaky);
  const auto given = DataOf(factors);
  r.factors = given.empty() ? nullptr : given.data();
  const Index parts = sums->dimensions()[0];
  float* wanted = saved->element_count() ? WithHugePages(saved) : nullptr;
  // Neighbouring tasks use the same weights, which then stay in cache. A task has 16 rows, so that
  // no two write to one cache line of the factors.
  return RunTasks(pool, parts, CeilDiv(r.rows, 16), [&](Index part, Index n) {
    for (Index row = 16 * n; row < std::min(r.rows, 16 * n + 16); row += kernels->lanes) {
      kernels->route_sums(r, backward, row / kernels->lanes, part, parts, sums->typed_data(),
                          wanted);
    }
  }, Multiplications(r));
}

ffi::Error RouteInputGrads(ffi::ThreadPool pool, In u, In w, In probes, ffi::RemainingArgs factors,
                           bool leaky, bool fixed_couplings, bool by_row, Out du, Out dw) {
  Routing r = AsRouting(u, w, probes, leaky, fixed_couplings);
  r.factors_by_row = by_row;
  const auto given = DataOf(factors);
  r.factors = given.empty() ? nullptr : given.data();
  const Index parts = dw->dimensions()[0];
  float *du_data = WithHugePages(du), *dw_data = WithHugePages(dw);
  return RunTasks(pool, parts, CeilDiv(r.types, kTypeTile), [&](Index part, Index type_tile) {
    kernels->route_input_grads(r, type_tile, part, parts, du_data, dw_data);
  }, 3 * Multiplications(r));
}

ffi::Error Agreement(ffi::ThreadPool pool, In u, In w, In probe, bool leaky, Index parts,
                     Out dots) {
  const Routing r = AsRouting(u, w, probe, leaky);
  float* data = WithHugePages(dots);
  return RunTasks(pool, parts, CeilDiv(r.rows, kernels->lanes), [&](Index part, Index row_block) {
    kernels->agreement(r, row_block, part, parts, data);
  }, Multiplications(r));
}

ffi::Error WeightedSum(ffi::ThreadPool pool, In u, In w, In no_probes, In factors, bool leaky,
                       Out sums) {
  const Routing r = AsRouting(u, w, no_probes, leaky);
  const Index parts = sums->dimensions()[0];
  return RunTasks(pool, parts, CeilDiv(r.rows, kernels->lanes), [&](Index part, Index row_block) {
    kernels->weighted_sum(r, factors.typed_data(), row_block, part, parts, sums->typed_data());
  }, Multiplications(r));
}

ffi::Error ProjectedSums(ffi::ThreadPool pool, In u, In w, In probes, bool leaky, Index spans,
                         Out sums) {
  const Routing r = AsRouting(u, w, probes, leaky);
  const Index parts = sums->dimensions()[0];
  return RunTasks(pool, CeilDiv(r.rows, kernels->lanes), parts, [&](Index row_block, Index part) {
    kernels->projected_sums(r, row_block, part, parts, spans, sums->typed_data());
  }, Multiplications(r));
}

ffi::Error ProjectedInputGrads(ffi::ThreadPool pool, In u, In w, In probes, bool leaky,
                               bool fixed_couplings, Index spans, Out du, Out dw) {
  const Routing r = AsRouting(u, w, probes, leaky, fixed_couplings);
  const Index parts = dw->dimensions()[0];
  return RunTasks(pool, CeilDiv(r.types, r.TypesInLine()), parts, [&](Index tile, Index part) {
    kernels->projected_input_grads(r, tile, part, parts, spans, du->typed_data(), dw->typed_data());
  }, 3 * Multiplications(r));
}

// `given` is empty in a forward pass without initial logits.
ffi::Error Attend(ffi::ThreadPool pool, In keys, In queries, In given, bool leaky, bool backward,
                  bool shared_keys, Out factors, Out sums) {
  const auto qs = queries.dimensions();
  const Attention a{qs[0], keys.dimensions()[1], qs[1], qs[2], qs[3], leaky, backward,
                    shared_keys, keys.typed_data(), queries.typed_data(),
                    given.element_count() ? given.typed_data() : nullptr};
  const Index parts = sums->dimensions()[0], pairs = a.rows * a.types;
  const Index work = 2 * a.positions * a.parents * (a.size + 64);  // for each pair
  const Index tasks = std::min(pairs, TasksFor(pairs * work));
  return RunTasks(pool, tasks, parts, [&](Index n, Index part) {
    kernels->attend(a, Share(pairs, n, tasks), part, parts, factors->typed_data(),
                    sums->typed_data());
  }, pairs * work);
}

// out [rows, size] = the sum of x [rows, positions, size] over the positions.
ffi::Error SumPositions(ffi::ThreadPool pool, In x, Out out) {
  const Index rows = x.dimensions()[0], positions = x.dimensions()[1], size = x.dimensions()[2];
  const Index work = 16 * x.element_count(), tasks = std::min(rows, TasksFor(work));
  return RunTasks(pool, 1, tasks, [&](Index, Index n) {
    for (auto [row, end] = Share(rows, n, tasks); row < end; ++row) {
      kernels->sum_positions(x.typed_data() + row * positions * size, positions, size,
                             out->typed_data() + row * size);
    }
  }, work);
}

// The operands are pairs of factors and a probe.
ffi::Error StoredVotesGrad(ffi::ThreadPool pool, ffi::RemainingArgs operands, Out dvotes) {
  const auto data = DataOf(operands);
  const auto size = dvotes->dimensions();
  const VotesGrad g{size[1], size[2], size[3], Index(data.size() / 2), data.data()};
  const Index rows = size[0], work = rows * g.children * g.parents * (g.size + 16) * (g.terms + 8);
  const Index parts = CeilDiv(TasksFor(work), std::max<Index>(rows, 1));
  return RunTasks(pool, rows, parts, [&](Index row, Index part) {
    kernels->votes_grad(g, row, Share(g.children, part, parts), dvotes->typed_data());
  }, work);
}

// The operands are pairs (left, right) of the same layout, whose products are added. `axes` holds
// each axis's group, size and three strides. The result's first axis is over parts of the depth. If
// `overlapping`, several products may be added to one value of a batch entry.
ffi::Error Contract(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                    ffi::Span<const int64_t> axes, bool overlapping, Out out) {
  constexpr Index kLeastRows = 192, kEnoughTasks = 8;
  const auto data = [&](Index n) { return operands.get<In>(n)->typed_data(); };
  const Index terms = operands.size() / 2;
  std::vector<std::array<Index, 3>> places;
  for (Index n = 0; n < terms; ++n) {
    places.push_back({data(2 * n) - data(0), data(2 * n + 1) - data(1)});
  }
  Contraction c{{}, data(0), data(1)};
  c.groups[kDepth] = {{terms, {}, places.data()}, {1, {}}};  // The last axis must be evenly spaced.
  Index size[4] = {1, 1, 1, terms};
  for (const int64_t* axis = axes.begin(); axis < axes.end(); axis += 5) {
    c.groups[axis[0]].push_back({axis[1], {axis[2], axis[3], axis[4]}});
    size[axis[0]] *= axis[1];
  }
  const Index parts = out->dimensions()[0], each = out->element_count() / parts;
  if (!size[kDepth]) std::fill_n(out->typed_data(), parts * each, 0.0f);
  if (!size[kDepth] || !each) return ffi::Error::Success();

  // Reading `right` takes about as long as multiplying it by 16 rows.
  const Index work = size[kBatch] * (size[kRows] + 16) * (size[kColumns] + 8) * (size[kDepth] + 8);
  const Index tasks = TasksFor(work), widest = size[kDepth] <= 128 ? 1024 : 256;
  const Index panels = CeilDiv(size[kColumns], 64), fewest = CeilDiv(size[kColumns], widest);
  const Index most_rows = CeilDiv(tasks, size[kBatch] * fewest * parts);
  const Index rows = overlapping ? 1 : std::min(CeilDiv(size[kRows], kLeastRows), most_rows);
  const Index wanted = CeilDiv(std::min(tasks, kEnoughTasks), size[kBatch] * rows * parts);
  const Index columns = overlapping ? 1 : std::clamp(wanted, fewest, panels);
  const Index blocks = rows * columns * parts;
  const Index batches = std::min(CeilDiv(tasks, blocks), size[kBatch]);
  return RunTasks(pool, batches, blocks, [&](Index batch, Index n) {
    const Index part = n / (rows * columns);
    const Range some = Share(panels, n % columns, columns);
    const Block block = {Share(size[kBatch], batch, batches),
                         Share(size[kRows], n / columns % rows, rows),
                         {64 * some.begin, std::min(64 * some.end, size[kColumns])},
                         Share(size[kDepth], part, parts)};
    float* to = out->typed_data() + part * each;
    if (overlapping) {
      const Index entry = each / size[kBatch];
      std::fill(to + block[kBatch].begin * entry, to + block[kBatch].end * entry, 0.0f);
    }
    kernels->contract(c, block, overlapping, to);
  }, work);
}

ffi::Error StoreVotes(ffi::ThreadPool pool, In u, In w, In no_probes, Out votes) {
  const Routing r = AsRouting(u, w, no_probes, false);
  return RunTasks(pool, 1, CeilDiv(r.children, kChildTile), [&](Index, Index tile) {
    kernels->store_votes(r, tile, votes->typed_data());
  }, Multiplications(r));
}

ffi::Error StoredSums(ffi::ThreadPool pool, In u, In w, In probes, In votes, bool leaky, Out sums) {
  const Routing r = AsRouting(u, w, probes, leaky);
  const Index parts = sums->dimensions()[0];
  return RunTasks(pool, parts, r.rows, [&](Index part, Index row) {
    kernels->stored_sums(r, votes.typed_data(), row, part, parts, sums->typed_data());
  }, Multiplications(r));
}

ffi::Error StoredInputGrads(ffi::ThreadPool pool, In u, In w, In probes, In votes, bool leaky,
                            bool fixed_couplings, Out du, Out dw) {
  const Routing r = AsRouting(u, w, probes, leaky, fixed_couplings);
  return RunTasks(pool, 1, CeilDiv(r.children, kChildTile), [&](Index, Index tile) {
    kernels->stored_input_grads(r, votes.typed_data(), tile, du->typed_data(), dw->typed_data());
  }, Multiplications(r));
}

// The operands are s for the squash, or s and dv for its gradient.
ffi::Error Squash(ffi::ThreadPool pool, ffi::RemainingArgs arrays, Out out) {
  const float* s = arrays.get<In>(0)->typed_data();
  const float* dv = arrays.size() > 1 ? arrays.get<In>(1)->typed_data() : nullptr;
  const Index size = out->dimensions().back(), capsules = out->element_count() / size;
  const Index work = 32 * capsules * size, tasks = TasksFor(work);
  return RunTasks(pool, 1, tasks, [&](Index, Index n) {
    kernels->squash(s, dv, Share(capsules, n, tasks), size, out->typed_data());
  }, work);
}

Matrix AsMatrix(In m) { return {m.typed_data(), m.dimensions()[0], m.dimensions()[1]}; }

// An array of four axes is [tile, row, column, channel]. kernels.h gives the layout of five.
Strides StridesOf(ffi::Span<const int64_t> size) {
  if (size.size() == 4) return {size[1] * size[2] * size[3], kChannels, size[2] * size[3], size[3]};
  const Index point = size[3] * kChannels;
  return {kChannels, size[1] * size[2] * point, size[2] * point, point};
}

ffi::Error ConvTransform(ffi::ThreadPool pool, In in, In rows, In columns, Out out) {
  const Transform t{AsMatrix(rows), AsMatrix(columns), StridesOf(in.dimensions()),
                    StridesOf(out->dimensions())};
  const auto points = in.dimensions().size() == 5 ? in.dimensions() : out->dimensions();
  return RunTasks(pool, points[0], points[3], [&](Index block, Index tile) {
    kernels->transform(t, tile, block, in.typed_data(), out->typed_data());
  });
}

ffi::Error ConvMultiply(ffi::ThreadPool pool, In x, In w, In rows, In columns, Out y) {
  const Product s{AsMatrix(rows), AsMatrix(columns), x.dimensions()[3], x.dimensions()[0],
                  y->dimensions()[0]};
  // Neighbouring tasks read the same part of x, which then stays in cache.
  return RunTasks(pool, s.rows.rows, s.out_blocks, [&](Index point, Index out_block) {
    kernels->multiply(s, point, out_block, x.typed_data(), w.typed_data(), y->typed_data());
  });
}

ffi::Error ConvWeightGrad(ffi::ThreadPool pool, In x, In dy, In rows, In columns, Out dw) {
  const Product s{AsMatrix(rows), AsMatrix(columns), x.dimensions()[3], x.dimensions()[0],
                  dy.dimensions()[0]};
  return RunTasks(pool, s.in_blocks, s.out_blocks, [&](Index in_block, Index out_block) {
    kernels->weight_grad(s, in_block, out_block, x.typed_data(), dy.typed_data(), dw->typed_data());
  });
}

Images AsImages(ffi::Span<const int64_t> size) { return {size[0], size[1], size[2], size[3]}; }

// `filter` is working memory, for w at the points.
ffi::Error WinogradConvolve(ffi::ThreadPool pool, In x, In w, Index top, Index left, Out y,
                            Out filter) {
  const Winograd c{AsImages(x.dimensions()), AsImages(y->dimensions()), top, left};
  const Index groups = CeilDiv(c.x.channels, 16);
  const ffi::Error error = RunTasks(pool, 1, groups, [&](Index, Index n) {
    kernels->winograd_filter(c, Share(c.x.channels, n, groups), w.typed_data(),
                             filter->typed_data());
  });
  if (error.failure()) return error;
  return RunTasks(pool, 1, CeilDiv(c.Tiles(), kTilesAtOnce), [&](Index, Index n) {
    kernels->winograd_tiles(c, n * kTilesAtOnce, x.typed_data(), filter->typed_data(),
                            y->typed_data());
  });
}

// The result's first axis is over parts of the tiles.
ffi::Error WinogradWeightGrad(ffi::ThreadPool pool, In x, In dy, Index top, Index left, Out dw) {
  const Winograd c{AsImages(x.dimensions()), AsImages(dy.dimensions()), top, left};
  const Index parts = dw->dimensions()[0], each = dw->element_count() / parts;
  const Index across = CeilDiv(c.y.channels, kChannels);
  const Index blocks = CeilDiv(c.x.channels, kChannels) * across;
  const auto block = [](Index n, Index count) {
    return Range{n * kChannels, std::min(count, (n + 1) * kChannels)};
  };
  return RunTasks(pool, parts, blocks, [&](Index part, Index n) {
    kernels->winograd_weight_grad(c, Share(c.Tiles(), part, parts), block(n / across, c.x.channels),
                                  block(n % across, c.y.channels), x.typed_data(), dy.typed_data(),
                                  dw->typed_data() + part * each);
  });
}

Poses AsPoses(In u, In w, In offsets) {
  const auto ws = w.dimensions();
  return {u.dimensions()[2], ws[0], ws[1], u.typed_data(), w.typed_data(), offsets.typed_data()};
}

ffi::Error EmMoments(ffi::ThreadPool pool, In u, In w, In offsets, In weights, In centre, Out first,
                     Out second) {
  const Poses p = AsPoses(u, w, offsets);
  return RunTasks(pool, 1, CeilDiv(p.rows, kernels->lanes), [&](Index, Index row_block) {
    kernels->moments(p, row_block, weights.typed_data(), centre.typed_data(), first->typed_data(),
                     second->typed_data());
  });
}

ffi::Error EmScores(ffi::ThreadPool pool, In u, In w, In offsets, In centre, In linear, In square,
                    Out scores) {
  const Poses p = AsPoses(u, w, offsets);
  return RunTasks(pool, 1, CeilDiv(p.rows, kernels->lanes), [&](Index, Index row_block) {
    kernels->scores(p, row_block, centre.typed_data(), linear.typed_data(), square.typed_data(),
                    scores->typed_data());
  });
}

ffi::Error EmGrads(ffi::ThreadPool pool, In u, In w, In offsets, In weights, In centre, In slope,
                   In intercept, Out du, Out dw) {
  const Poses p = AsPoses(u, w, offsets);
  return RunTasks(pool, 1, CeilDiv(p.children, kPoseTile), [&](Index, Index tile) {
    kernels->pose_grads(p, tile, weights.typed_data(), centre.typed_data(), slope.typed_data(),
                        intercept.typed_data(), du->typed_data(), dw->typed_data());
  });
}

auto Pool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }
auto ThreeInputs() { return Pool().Arg<In>().Arg<In>().Arg<In>(); }
auto FiveInputs() { return ThreeInputs().Arg<In>().Arg<In>(); }
auto WithMargins() { return Pool().Arg<In>().Arg<In>().Attr<Index>("top").Attr<Index>("left"); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_route_sums, RouteSums,
                              ThreeInputs().RemainingArgs().Attr<bool>("leaky")
                                  .Attr<bool>("backward").Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_route_input_grads, RouteInputGrads,
                              ThreeInputs().RemainingArgs().Attr<bool>("leaky")
                                  .Attr<bool>("fixed_couplings").Attr<bool>("by_row")
                                  .Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_agreement, Agreement,
                              ThreeInputs().Attr<bool>("leaky").Attr<Index>("parts").Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_weighted_sum, WeightedSum,
                              ThreeInputs().Arg<In>().Attr<bool>("leaky").Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_projected_sums, ProjectedSums,
                              ThreeInputs().Attr<bool>("leaky").Attr<Index>("spans").Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_projected_input_grads, ProjectedInputGrads,
                              ThreeInputs().Attr<bool>("leaky").Attr<bool>("fixed_couplings")
                                  .Attr<Index>("spans").Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_attend, Attend,
                              ThreeInputs().Attr<bool>("leaky").Attr<bool>("backward")
                                  .Attr<bool>("shared_keys").Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_sum_positions, SumPositions, Pool().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_votes_grad, StoredVotesGrad, Pool().RemainingArgs().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_contract, Contract,
                              Pool().RemainingArgs().Attr<ffi::Span<const int64_t>>("axes")
                                  .Attr<bool>("overlapping").Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_store_votes, StoreVotes, ThreeInputs().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_stored_sums, StoredSums,
                              ThreeInputs().Arg<In>().Attr<bool>("leaky").Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_stored_input_grads, StoredInputGrads,
                              ThreeInputs().Arg<In>().Attr<bool>("leaky")
                                  .Attr<bool>("fixed_couplings").Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_squash, Squash, Pool().RemainingArgs().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_conv_transform, ConvTransform, ThreeInputs().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_conv_multiply, ConvMultiply, ThreeInputs().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_conv_weight_grad, ConvWeightGrad,
                              ThreeInputs().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_winograd, WinogradConvolve, WithMargins().Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_winograd_weight_grad, WinogradWeightGrad,
                              WithMargins().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_em_moments, EmMoments, FiveInputs().Ret<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_em_scores, EmScores, FiveInputs().Arg<In>().Ret<In>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(caps_em_grads, EmGrads,
                              FiveInputs().Arg<In>().Arg<In>().Ret<In>().Ret<In>());

// Returns the number of float32 lanes in a vector of the kernels in use.
extern "C" int caps_lanes() { return kernels->lanes; }

// Switches to the widest kernels that this CPU runs, up to a limit, so that tests reach them all.
// No handler may be running.
extern "C" void caps_limit_lanes(int max_lanes) { kernels = Widest(max_lanes); }

#pragma GCC visibility pop

}  // namespace caps
