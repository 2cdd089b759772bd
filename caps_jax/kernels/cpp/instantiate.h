// Compiles every kernel for one instruction set. The including file defines CAPS_NAME, CAPS_LANES,
// CAPS_REGISTERS and, unless it is the compiler's default, CAPS_TARGET.
//
// The standard headers come before the target is raised, and the kernels have internal linkage,
// so the linker can never hand wide instructions to a caller on a CPU that lacks them.
#include "kernels.h"
#ifdef CAPS_TARGET
#include <immintrin.h>
#endif

#define CAPS_PRAGMA(...) CAPS_PRAGMA_TEXT(__VA_ARGS__)
#define CAPS_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)

#if defined(CAPS_TARGET) && defined(__clang__)
CAPS_PRAGMA(clang attribute push(__attribute__((target(CAPS_TARGET))), apply_to = function))
#elif defined(CAPS_TARGET)
CAPS_PRAGMA(GCC target(CAPS_TARGET))
#endif

namespace caps {
namespace {

constexpr int kLanes = CAPS_LANES;
constexpr int kRegisters = CAPS_REGISTERS;

#include "simd.h"
// The order matters: each header uses those above it.
#include "contraction.h"
#include "convolution.h"
#include "winograd.h"
#include "gaussians.h"
#include "routing.h"
#include "attention.h"
#include "halves.h"
#include "projected.h"
#include "squash.h"
#include "stored.h"

}  // namespace

const Kernels CAPS_NAME = {
    kLanes, RouteSums, RouteInputGrads, Agreement, WeightedSum, ProjectedSums, ProjectedInputGrads,
    Attend, SumPositions, AddTerms, ContractBlock, StoreVotes, StoredSums, StoredInputGrads, Squash,
    TransformTile, Multiply, WeightGrad, WinogradFilter, WinogradTiles, WinogradWeightGrad, Moments,
    Scores, PoseGrads};

}  // namespace caps

#if defined(CAPS_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
