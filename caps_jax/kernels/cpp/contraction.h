// A batched matrix product whose axes may each be several strided axes of the arrays, so that
// neither an einsum nor a convolution needs a transposed or gathered copy of its operands.

constexpr int kPanelVectors = kRegisters / 8;
constexpr Index kPanel = kPanelVectors * kLanes;  // columns that are multiplied at once
constexpr Index kMostHeight = 8;

// Returns the height of the largest tile whose sums leave registers for the operands.
constexpr Index TileHeight(Index vectors) { return vectors == kPanelVectors ? 6 : kMostHeight; }

using Offsets = List<Index>;

// Returns the offsets, in one of the three arrays, of the indices [begin, end) of a group of axes.
Offsets OffsetsOf(const Group& group, Operand operand, Index begin, Index end) {
  Offsets offsets(end - begin);
  const Axis last = group.empty() ? Axis{1, {}} : group.back();
  for (Index i = begin; i < end;) {
    Index offset = 0, rest = i;
    for (Index n = group.size(); n-- > 0; rest /= group[n].size) {
      const Index index = rest % group[n].size;
      offset +=
          group[n].places ? group[n].places[index][operand] : index * group[n].strides[operand];
    }
    const Index stop = std::min(end, (i / last.size + 1) * last.size);
    for (; i < stop; ++i, offset += last.strides[operand]) offsets[i - begin] = offset;
  }
  return offsets;
}

// Consecutive indices that are also adjacent in memory. No run crosses a multiple of kLanes.
struct Run {
  Index index, offset;
  int count;
};
using Runs = List<Run>;

inline Runs RunsOf(const Index* offsets, Index count) {
  Runs runs;
  runs.reserve(CeilDiv(count, kLanes));
  for (Index i = 0, end; i < count; i = end) {
    const Index stop = std::min(count, (i / kLanes + 1) * kLanes);
    for (end = i + 1; end < stop && offsets[end] - end == offsets[i] - i;) ++end;
    runs.push_back({i, offsets[i], int(end - i)});
  }
  return runs;
}

// to[k * stride + i] = from[rows[k] + the offset of i].
void Gather(const float* from, const Index* rows, Index count, const Runs& runs,
                   Index stride, float* to) {
  for (const Run run : runs) {
    for (Index k = 0; k < count; ++k) {
      StoreSome(to + k * stride + run.index, run.count,
                LoadSome(from + rows[k] + run.offset, run.count));
    }
  }
}

// to[k * kPanel + i] = from[columns[i] + the offset of k], for an array that runs along k.
void GatherTransposed(const float* from, const Index* columns, Index count, const Runs& runs,
                             float* to) {
  for (Index i0 = 0; i0 < count; i0 += kLanes) {
    const float* starts[kLanes];
    for (Index i = 0; i < kLanes; ++i) starts[i] = from + columns[std::min(i0 + i, count - 1)];
    for (const Run run : runs) {
      Vec square[kLanes];
      CAPS_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = LoadSome(starts[i] + run.offset, run.count);
      }
      Transpose(square);
      CAPS_UNROLL for (int k = 0; k < kLanes; ++k) {
        if (k < run.count) Store(to + (run.index + k) * kPanel + i0, square[k]);
      }
    }
  }
}

// out[out_rows[i] + out_columns[n]] = sum_k left[rows[i] + depths[k]] * right[k * stride + n].
struct Tile {
  const float *left, *right;
  float* out;
  const Index *rows, *depths, *out_rows, *out_columns;
  Index depth, stride;
  bool add;
  const float* const* wanted;  // `depth` addresses, which are prefetched during the product
};

template <int kHeight, int kWidth>
void MultiplyTile(const Tile& t) {
  const float *left[kHeight], *right = t.right;
  Vec sums[kHeight][kWidth];
  CAPS_UNROLL for (int i = 0; i < kHeight; ++i) {
    left[i] = t.left + t.rows[i];
    CAPS_UNROLL for (int v = 0; v < kWidth; ++v) sums[i][v] = Vec{};
  }
  const Index stride = t.stride, *depths = t.depths + t.depth;
  const float* const* wanted = t.wanted + t.depth;
  for (Index k = -t.depth; k; ++k, right += stride) {
    Prefetch(wanted[k], 0, 1);
    CAPS_UNROLL for (int i = 0; i < kHeight; ++i) {
      const float x = left[i][depths[k]];
      CAPS_UNROLL for (int v = 0; v < kWidth; ++v) sums[i][v] += x * Load(right + v * kLanes);
    }
  }
  const bool add = t.add;
  Index columns[kWidth];
  CAPS_UNROLL for (int v = 0; v < kWidth; ++v) columns[v] = t.out_columns[v * kLanes];
  CAPS_UNROLL for (int i = 0; i < kHeight; ++i) {
    float* row = t.out + t.out_rows[i];
    CAPS_UNROLL for (int v = 0; v < kWidth; ++v) {
      Store(row + columns[v], add ? sums[i][v] + Load(row + columns[v]) : sums[i][v]);
    }
  }
}

template <int... kShape>
inline void MultiplyTile(const Tile& t, Index height, Index vectors,
                         std::integer_sequence<int, kShape...>) {
  static constexpr void (*kTiles[])(const Tile&) = {
      MultiplyTile<std::min<int>(kShape % kMostHeight + 1, TileHeight(kShape / kMostHeight + 1)),
                   kShape / kMostHeight + 1>...};
  kTiles[(vectors - 1) * kMostHeight + height - 1](t);
}

// Up to kPanel columns.
struct Panel {
  Index begin, count;
  Runs right, out;
  bool whole_in_right;  // In `right` the panel is contiguous full vectors, so it needs no copy.
};

// A range of the depth, which is the summed axes.
struct Slab {
  Index begin, count;
  Runs left, right;
  Index stride;  // in `right`, or 0 if it is uneven
};

constexpr Index kMostDepth = 8192 / kPanel;  // A copy of `right` then fits the L1 cache.

inline List<Panel> PanelsOf(const Offsets& right, const Offsets& out) {
  List<Panel> panels;
  for (Index n = 0, end = out.size(); n < end; n += kPanel) {
    const Index count = std::min(kPanel, end - n);
    Panel p{n, count, RunsOf(&right[n], count), RunsOf(&out[n], count), false};
    p.whole_in_right =
        Index(p.right.size()) * kLanes == count && right[n + count - 1] == right[n] + count - 1;
    panels.push_back(std::move(p));
  }
  return panels;
}

inline List<Slab> SlabsOf(const Offsets& left, const Offsets& right) {
  const Index end = right.size();
  const Index depth = CeilDiv(end, CeilDiv(end, kMostDepth) * kLanes) * kLanes;
  List<Slab> slabs;
  for (Index k = 0; k < end; k += depth) {
    const Index count = std::min(depth, end - k);
    Index stride = count > 1 ? right[k + 1] - right[k] : 1;
    for (Index n = k + 1; n < k + count; ++n) stride *= right[n] - right[n - 1] == stride;
    slabs.push_back({k, count, RunsOf(&left[k], count), RunsOf(&right[k], count), stride});
  }
  return slabs;
}

// A queue of cache lines to prefetch, one in each round of a tile's inner loop. The hardware
// prefetcher misses strided operands, and a burst of prefetches would stall the core.
class Wanted {
 public:
  explicit Wanted(Index most) : lines_((most + kMostDepth) / (sizeof(Vec) / sizeof(float*)) + 1) {}

  void Clear() { next_ = end_ = reinterpret_cast<const float**>(lines_.at(0)); }

  void Add(const float* base, const Index* offsets, Index count, const Runs& runs) {
    Index last = -16;
    const float** first = end_;
    for (const Run run : runs) {
      if (std::abs(run.offset - last) >= 16) *end_++ = base + offsets[0] + (last = run.offset);
    }
    const Index width = end_ - first;
    for (Index n = 1, kept = 0; n < count; ++n) {
      if (std::abs(offsets[n] - offsets[kept]) < 16) continue;
      const Index shift = offsets[kept = n] - offsets[0];
      for (Index i = 0; i < width; ++i) end_[i] = first[i] + shift;
      end_ += width;
    }
  }

  // Pads the queue with an address that is already cached, as often as the last tile may need.
  void Close(Index depth) { std::fill_n(end_, depth, lines_.floats()); }

  const float* const* Take(Index count) {
    return std::exchange(next_, std::min(end_, next_ + count));
  }

 private:
  Scratch lines_;
  const float **next_, **end_;
};

// Multiplies `rows` rows of a tile's operands, in tiles of even heights.
void MultiplyPanel(Tile t, Index rows, Index vectors, Wanted& wanted) {
  constexpr std::make_integer_sequence<int, kPanelVectors * kMostHeight> shapes;
  const Index tiles = CeilDiv(rows, TileHeight(vectors)), low = rows / tiles, taller = rows % tiles;
  for (Index n = 0; n < tiles; ++n) {
    const Index height = low + (n < taller);
    t.wanted = wanted.Take(t.depth);
    MultiplyTile(t, height, vectors, shapes);
    t.rows += height, t.out_rows += height;
  }
}

// The reverse of Gather. With `add`, the values are added to the destination.
void Scatter(const float* from, const Index* rows, Index count, const Runs& runs, bool add,
                    float* to) {
  for (const Run run : runs) {
    for (Index i = 0; i < count; ++i) {
      float* place = to + rows[i] + run.offset;
      const Vec sum = LoadSome(from + i * kPanel + run.index, run.count);
      StoreSome(place, run.count, add ? sum + LoadSome(place, run.count) : sum);
    }
  }
}

inline Offsets Evenly(Index count, Index stride) {
  Offsets offsets(count);
  for (Index n = 0; n < count; ++n) offsets[n] = n * stride;
  return offsets;
}

// Computes one block of a contraction, in steps of one batch entry, band of rows and slab.
class Contractor {
 public:
  Contractor(const Contraction& c, const Block& block) : c_(c), block_(block) {}

  // With `add`, the products are added to what `out` holds.
  void Compute(bool add, float* out) {
    packed_.Zero();
    const Step end{Index(batch_[kOut].size()), 0, 0};
    for (Step step{}, next; step.entry < end.entry; step = next) {
      next = After(step);
      wanted_.Clear();
      WantResult(step, out);
      if (next.entry < end.entry) WantOperands(step, next);
      wanted_.Close(depth_);
      Multiply(step, add, out);
    }
  }

 private:
  static constexpr Index kMostBand = 192, kFewRows = 64, kFarApart = 512;

  struct Step {
    Index entry, band, slab;
  };

  Offsets Of(GroupName group, Operand operand) const {
    return OffsetsOf(c_.groups[group], operand, block_[group].begin, block_[group].end);
  }

  Step After(Step s) const {
    if (s.slab + 1 < Index(slabs_.size())) return {s.entry, s.band, s.slab + 1};
    return s.band + 1 < bands_ ? Step{s.entry, s.band + 1, 0} : Step{s.entry + 1, 0, 0};
  }

  Index Height(Step s) const { return std::min<Index>(band_, rows_.size() - s.band * band_); }

  void WantResult(Step s, float* out) {
    if (s.slab > 0) return;
    for (const Panel& panel : panels_) {
      wanted_.Add(out + batch_[kOut][s.entry], &out_rows_[s.band * band_], Height(s), panel.out);
    }
  }

  void WantOperands(Step now, Step s) {
    const Slab& slab = slabs_[s.slab];
    const float* left = c_.left + batch_[kLeft][s.entry];
    const float* right = c_.right + batch_[kRight][s.entry];
    if (s.band == 0 && (s.entry == 0 || batch_[kRight][s.entry] != batch_[kRight][now.entry])) {
      if (transposed_) wanted_.Add(right, columns_.data(), columns_.size(), slab.right);
      if (!transposed_) wanted_.Add(right, &right_depths_[slab.begin], slab.count, column_runs_);
    }
    if (left_runs_deep_) {
      wanted_.Add(left, &rows_[s.band * band_], Height(s), slab.left);
    } else {
      wanted_.Add(left, &left_depths_[slab.begin], slab.count, row_runs_[s.band]);
    }
  }

  void Multiply(Step s, bool add, float* out) {
    const Slab& slab = slabs_[s.slab];
    const Index height = Height(s), *depths = &right_depths_[slab.begin];
    const Index* out_rows = &out_rows_[s.band * band_];
    const float* right = c_.right + batch_[kRight][s.entry];
    out += batch_[kOut][s.entry];
    Tile t{};
    t.left = c_.left + batch_[kLeft][s.entry], t.rows = &rows_[s.band * band_];
    t.depths = &left_depths_[slab.begin], t.depth = slab.count;
    if (pack_left_) {
      Gather(t.left, t.depths, t.depth, row_runs_[s.band], left_stride_, packed_left_.floats());
      t.left = packed_left_.floats(), t.rows = counting_.data(), t.depths = packed_depths_.data();
    }
    for (const Panel& panel : panels_) {
      const bool near = slab.stride == panel.count || (slab.stride && height <= kFewRows);
      t.right = packed_.floats(), t.stride = kPanel;
      if (panel.whole_in_right && near) {
        t.right = right + depths[0] + columns_[panel.begin], t.stride = slab.stride;
      } else if (transposed_) {
        GatherTransposed(right, &columns_[panel.begin], panel.count, slab.right, packed_.floats());
      } else {
        Gather(right, depths, slab.count, panel.right, kPanel, packed_.floats());
      }
      // A panel whose vectors are not contiguous in the result is summed in scratch memory.
      const bool aside = Index(panel.out.size()) * kLanes != panel.count;
      t.out = aside ? sums_.floats() + (slabs_.size() > 1) * panel.begin * band_ : out;
      t.out_rows = aside ? sum_rows_.data() : out_rows;
      t.out_columns = aside ? counting_.data() : &out_columns_[panel.begin];
      t.add = s.slab > 0 || (add && !aside);
      MultiplyPanel(t, height, CeilDiv(panel.count, kLanes), wanted_);
      if (aside && &slab == &slabs_.back()) Scatter(t.out, out_rows, height, panel.out, add, out);
    }
  }

  List<Runs> RowRuns() const {
    List<Runs> runs;
    for (Index n = 0; !left_runs_deep_ && n < bands_; ++n) {
      runs.push_back(RunsOf(&rows_[n * band_], Height({0, n, 0})));
    }
    return runs;
  }

  const Contraction& c_;
  const Block& block_;
  const Offsets batch_[3] = {Of(kBatch, kLeft), Of(kBatch, kRight), Of(kBatch, kOut)};
  const Offsets rows_ = Of(kRows, kLeft), out_rows_ = Of(kRows, kOut);
  const Offsets columns_ = Of(kColumns, kRight), out_columns_ = Of(kColumns, kOut);
  const Offsets left_depths_ = Of(kDepth, kLeft), right_depths_ = Of(kDepth, kRight);
  const List<Panel> panels_ = PanelsOf(columns_, out_columns_);
  const List<Slab> slabs_ = SlabsOf(left_depths_, right_depths_);
  const Index depth_ = slabs_[0].count, width_ = panels_.size() * kPanel;
  const Index band_ = CeilDiv(rows_.size(), CeilDiv(rows_.size(), kMostBand));
  const Index bands_ = CeilDiv(rows_.size(), band_);
  const bool left_runs_deep_ = Index(slabs_[0].left.size()) < depth_;  // and not along the rows
  const List<Runs> row_runs_ = RowRuns();
  const Runs column_runs_ = RunsOf(columns_.data(), columns_.size());
  const bool transposed_ = slabs_[0].right.size() * columns_.size() < column_runs_.size() * depth_;

  // Cache lines that lie far apart compete for the same few cache sets, so they are copied.
  const bool pack_left_ =
      !left_runs_deep_ && depth_ > kLanes && left_depths_[1] - left_depths_[0] >= kFarApart;
  const Index left_stride_ = (CeilDiv(band_, kLanes) | 1) * kLanes;
  const Offsets packed_depths_ = Evenly(pack_left_ * depth_, left_stride_);
  const Offsets counting_ = Evenly(std::max(band_, kPanel), 1), sum_rows_ = Evenly(band_, kPanel);
  const Scratch packed_{depth_ * kPanelVectors};
  const Scratch sums_{band_ * (slabs_.size() > 1 ? width_ : kPanel) / kLanes};
  const Scratch packed_left_{pack_left_ * depth_ * left_stride_ / kLanes};
  Wanted wanted_{band_ * width_ + depth_ * (band_ + width_)};
};

void ContractBlock(const Contraction& c, const Block& block, bool add, float* out) {
  Contractor(c, block).Compute(add, out);
}
