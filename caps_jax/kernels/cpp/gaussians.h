// The passes of EM routing, with a row in each lane. A vote V_ij = u_i W_ij + offset_i is formed in
// registers, one of its four lines at a time. gaussians.py says what each pass computes.

// Accesses up to kLanes rows, in arrays whose last axis is the rows.
class RowBlock {
 public:
  RowBlock(const Poses& p, Index first)
      : p_(p), first_(first), count_(std::min<Index>(kLanes, p.rows - first)) {}

  CAPS_INLINE Vec Get(const float* array, Index at) const {
    return LoadSome(array + at * p_.rows + first_, count_);
  }
  CAPS_INLINE void Put(float* array, Index at, Vec v) const {
    StoreSome(array + at * p_.rows + first_, count_, v);
  }
  CAPS_INLINE void GetLine(const float* array, Index pose, int line, Vec (&v)[4]) const {
    CAPS_UNROLL for (int k = 0; k < 4; ++k) v[k] = Get(array, pose * kPose + 4 * line + k);
  }
  CAPS_INLINE void PutLine(float* array, Index pose, int line, const Vec (&v)[4]) const {
    CAPS_UNROLL for (int k = 0; k < 4; ++k) Put(array, pose * kPose + 4 * line + k, v[k]);
  }

 private:
  const Poses& p_;
  Index first_;
  int count_;
};

CAPS_INLINE inline Vec Vote(const Poses& p, Index i, Index j, int line, int c, const Vec* u) {
  const float* w = p.w + (i * p.parents + j) * kPose;
  Vec v = Splat(p.offsets[i * kPose + 4 * line + c]);
  CAPS_UNROLL for (int k = 0; k < 4; ++k) v += u[k] * w[4 * k + c];
  return v;
}

// Copies the rows' poses, which lie far apart in the input, into `[children, 16]` vectors.
inline void Gather(const Poses& p, const RowBlock& rows, const Scratch& u) {
  for (Index n = 0; n < p.children * kPose; ++n) u[n] = rows.Get(p.u, n);
}

void Moments(const Poses& p, Index row_block, const float* weights, const float* centre,
             float* first, float* second) {
  const RowBlock rows(p, row_block * kLanes);
  const Scratch u(p.children * kPose), weight(p.children);
  Gather(p, rows, u);
  for (Index j = 0; j < p.parents; ++j) {
    for (Index i = 0; i < p.children; ++i) weight[i] = rows.Get(weights, i * p.parents + j);
    for (int line = 0; line < 4; ++line) {
      Vec middle[4], sums[4] = {}, squares[4] = {};
      rows.GetLine(centre, j, line, middle);
      for (Index i = 0; i < p.children; ++i) {
        CAPS_UNROLL for (int c = 0; c < 4; ++c) {
          const Vec d = Vote(p, i, j, line, c, u.at(i * kPose + 4 * line)) - middle[c];
          const Vec weighted = weight[i] * d;
          sums[c] += weighted;
          squares[c] += weighted * d;
        }
      }
      rows.PutLine(first, j, line, sums);
      rows.PutLine(second, j, line, squares);
    }
  }
}

void Scores(const Poses& p, Index row_block, const float* centre, const float* linear,
            const float* square, float* scores) {
  const RowBlock rows(p, row_block * kLanes);
  const Scratch u(p.children * kPose), score(p.children);
  Gather(p, rows, u);
  for (Index j = 0; j < p.parents; ++j) {
    score.Zero();
    for (int line = 0; line < 4; ++line) {
      Vec middle[4], of_d[4], of_square[4];
      rows.GetLine(centre, j, line, middle);
      rows.GetLine(linear, j, line, of_d);
      rows.GetLine(square, j, line, of_square);
      for (Index i = 0; i < p.children; ++i) {
        Vec sum = score[i];
        CAPS_UNROLL for (int c = 0; c < 4; ++c) {
          const Vec d = Vote(p, i, j, line, c, u.at(i * kPose + 4 * line)) - middle[c];
          sum += (of_square[c] * d + of_d[c]) * d;
        }
        score[i] = sum;
      }
    }
    for (Index i = 0; i < p.children; ++i) rows.Put(scores, i * p.parents + j, score[i]);
  }
}

// Computes du and dw for a tile of children, from dV_ij = weights_ij (slope_j D_ij + intercept_j).
void PoseGrads(const Poses& p, Index tile, const float* weights, const float* centre,
               const float* slope, const float* intercept, float* du, float* dw) {
  const Index begin = tile * kPoseTile, count = std::min(kPoseTile, p.children - begin);
  const Scratch sums(count * p.parents * kPose), u(count * kPose), grads(count * kPose);
  sums.Zero();
  for (Index first = 0; first < p.rows; first += kLanes) {
    const RowBlock rows(p, first);
    for (Index n = 0; n < count * kPose; ++n) u[n] = rows.Get(p.u, begin * kPose + n);
    grads.Zero();
    for (Index j = 0; j < p.parents; ++j) {
      Vec middle[kPose], slopes[kPose], intercepts[kPose];
      for (int h = 0; h < kPose; ++h) {
        middle[h] = rows.Get(centre, j * kPose + h);
        slopes[h] = rows.Get(slope, j * kPose + h);
        intercepts[h] = rows.Get(intercept, j * kPose + h);
      }
      for (Index n = 0; n < count; ++n) {
        const Index i = begin + n;
        const Vec weight = rows.Get(weights, i * p.parents + j);
        const float* w = p.w + (i * p.parents + j) * kPose;
        Vec* sum = sums.at((n * p.parents + j) * kPose);
        Vec held[kPose];
        CAPS_UNROLL for (int h = 0; h < kPose; ++h) held[h] = sum[h];
        for (int line = 0; line < 4; ++line) {
          const Vec* pose = u.at(n * kPose + 4 * line);
          Vec dv[4];
          CAPS_UNROLL for (int c = 0; c < 4; ++c) {
            const int h = 4 * line + c;
            const Vec d = Vote(p, i, j, line, c, pose) - middle[h];
            dv[c] = weight * (slopes[h] * d + intercepts[h]);
          }
          CAPS_UNROLL for (int k = 0; k < 4; ++k) {
            Vec grad = grads[n * kPose + 4 * line + k];
            CAPS_UNROLL for (int c = 0; c < 4; ++c) {
              held[4 * k + c] += pose[k] * dv[c];
              grad += dv[c] * w[4 * k + c];
            }
            grads[n * kPose + 4 * line + k] = grad;
          }
        }
        CAPS_UNROLL for (int h = 0; h < kPose; ++h) sum[h] = held[h];
      }
    }
    for (Index n = 0; n < count * kPose; ++n) rows.Put(du, begin * kPose + n, grads[n]);
  }
  SumLanes(sums.at(0), count * p.parents * kPose, dw + begin * p.parents * kPose);
}
