// The kernels that the XLA handlers call, for each instruction set. Nothing here depends on XLA.
//
// Each function does one task: a piece of work whose outputs no other task touches. How work
// is cut into tasks depends on sizes alone, so results do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <limits>
#include <new>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "arena.h"

namespace caps {

using Index = int64_t;

constexpr Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }

// The children that are transposed into SIMD lanes at once, and the types in a gradient task.
constexpr Index kChildTile = 16, kTypeTile = 32;

// A row is an example. Probes are the arrays whose dot products with the votes are needed: the
// guides g (see routing/dynamic.py), and the gradients ds of the sums.
struct Routing {
  Index rows, children, types, parents, in_dim, out_dim, num_probes;
  bool leaky;
  bool fixed_couplings;  // The gradient takes the couplings as constants.
  const float* u;       // [rows, children, in_dim]
  const float* w;       // [types, parents, in_dim, out_dim]
  const float* probes;  // [num_probes, rows, parents, out_dim]
  const float* const* factors = nullptr;  // Arrays of couplings or the like: see routing.h.
  bool factors_by_row = false;            // They are [rows, children, parents], and not in bands.

  // The number of rows whose factors lie side by side. `_band` in cpu/lanes.py must match it.
  Index RowsInBand() const { return rows % 16 ? rows : 16; }

  // The number of child types that fill a cache line, or all types if there are fewer.
  Index TypesInLine() const { return std::min(types, CeilDiv(16, in_dim)); }
};

struct Range {
  Index begin, end;
};

// Returns the nth of `parts` nearly equal pieces of [0, count).
constexpr Range Share(Index count, Index n, Index parts) {
  return {count * n / parts, count * (n + 1) / parts};
}

struct Attention {
  Index rows, positions, types, parents, size;
  bool leaky, backward;
  bool shared_keys;      // All parents see the same key. If not, there is one type.
  const float* keys;     // [rows, positions, types or parents, size]
  const float* queries;  // [rows, types, parents, size]
  const float* given;    // [rows, types, parents, positions]: c if `backward`, or else any logits

  Index KeyStride() const { return (shared_keys ? types : parents) * size; }
};

// The gradient of stored votes [rows, children, parents, size], as a sum of terms.
struct VotesGrad {
  Index children, parents, size, terms;
  const float* const* operands;  // each term's factors [rows, J, I], and then probe [rows, J, size]
};

// out[batch, rows, columns] = the sum over depth of left[batch, rows, depth] right[batch, depth,
// columns]. Each of the four is a group of axes, of which the last runs fastest.
enum Operand { kLeft, kRight, kOut };
enum GroupName { kBatch, kRows, kColumns, kDepth };

struct Axis {
  Index size, strides[3];
  const std::array<Index, 3>* places = nullptr;  // Offsets in place of strides. Not on a last axis.
};
using Group = std::vector<Axis>;
using Block = std::array<Range, 4>;

struct Contraction {
  Group groups[4];
  const float *left, *right;
};

// The votes of EM routing. A pose is a 4x4 matrix, and a gradient task owns a tile of children.
constexpr Index kPose = 16, kPoseTile = 12;

struct Poses {
  Index rows, children, parents;
  const float* u;        // [children, kPose, rows]
  const float* w;        // [children, parents, kPose]
  const float* offsets;  // [children, kPose]
};

// The convolution works on blocks of this many channels. Between its transforms an array is "at the
// points" of evaluation: [channel block, row point, column point, tile, kChannels].
constexpr Index kChannels = 64;

struct Matrix {
  const float* data;
  Index rows, columns;
};

struct Strides {
  Index tile, block, row, column;
};

struct Transform {
  Matrix rows, columns;  // [out, in] for each spatial axis
  Strides in, out;
};

struct Product {
  Matrix rows, columns;  // [points, kernel size] for each spatial axis
  Index tiles, in_blocks, out_blocks;
};

// The sizes of an array [rows, height, width, channels].
struct Images {
  Index rows, height, width, channels;
};

// A 3x3 convolution from x to y, in tiles of 4x4 outputs. See winograd.h.
constexpr Index kPoints = 36, kTilesAtOnce = 24;

struct Winograd {
  Images x, y;
  Index top, left;  // the zeros before x's first row and column

  Index TilesDown() const { return CeilDiv(y.height, 4); }
  Index TilesAcross() const { return CeilDiv(y.width, 4); }
  Index Tiles() const { return y.rows * TilesDown() * TilesAcross(); }
};

struct Kernels {
  int lanes;
  void (*route_sums)(const Routing&, bool backward, Index row_block, Index part, Index parts,
                     float* sums, float* factors);
  void (*route_input_grads)(const Routing&, Index type_tile, Index part, Index parts, float* du,
                            float* dw);
  void (*agreement)(const Routing&, Index row_block, Index part, Index parts, float* dots);
  void (*weighted_sum)(const Routing&, const float* factors, Index row_block, Index part,
                       Index parts, float* sums);
  void (*projected_sums)(const Routing&, Index row_block, Index part, Index parts, Index spans,
                         float* sums);
  void (*projected_input_grads)(const Routing&, Index tile, Index part, Index parts, Index spans,
                                float* du, float* dw);
  void (*attend)(const Attention&, Range pairs, Index part, Index parts, float* factors,
                 float* sums);
  void (*sum_positions)(const float* x, Index positions, Index size, float* out);
  void (*votes_grad)(const VotesGrad&, Index row, Range children, float* dvotes);
  void (*contract)(const Contraction&, const Block&, bool add, float* out);
  void (*store_votes)(const Routing&, Index tile, float* votes);
  void (*stored_sums)(const Routing&, const float* votes, Index row, Index part, Index parts,
                      float* sums);
  void (*stored_input_grads)(const Routing&, const float* votes, Index tile, float* du, float* dw);
  void (*squash)(const float* s, const float* dv, Range capsules, Index size, float* out);
  void (*transform)(const Transform&, Index tile, Index block, const float* in, float* out);
  void (*multiply)(const Product&, Index row_point, Index out_block, const float* x,
                   const float* w, float* y);
  void (*weight_grad)(const Product&, Index in_block, Index out_block, const float* x,
                      const float* dy, float* dw);
  void (*winograd_filter)(const Winograd&, Range channels, const float* w, float* at_points);
  void (*winograd_tiles)(const Winograd&, Index first, const float* x, const float* filter,
                         float* y);
  void (*winograd_weight_grad)(const Winograd&, Range tiles, Range channels, Range features,
                               const float* x, const float* dy, float* dw);
  void (*moments)(const Poses&, Index row_block, const float* weights, const float* centre,
                  float* first, float* second);
  void (*scores)(const Poses&, Index row_block, const float* centre, const float* linear,
                 const float* square, float* scores);
  void (*pose_grads)(const Poses&, Index tile, const float* weights, const float* centre,
                     const float* slope, const float* intercept, float* du, float* dw);
};

extern const Kernels kBaseline;  // SSE2 on x86-64, NEON on aarch64
#ifdef __x86_64__
extern const Kernels kAvx2;
extern const Kernels kAvx512;
#endif

}  // namespace caps
