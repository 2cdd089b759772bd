// The squash of capsules.py and its gradient, with a capsule in each lane.

// Normalises s [size] in place, and returns the lengths. Scaling keeps the squares in range.
inline Vec Polar(Vec* s, Index size) {
  const Vec largest = Splat(std::numeric_limits<float>::max() / 8);
  Vec scale{}, norm{};
  for (Index n = 0; n < size; ++n) {
    const Vec magnitude = s[n] < 0 ? -s[n] : s[n];
    scale = magnitude > scale ? magnitude : scale;
  }
  const auto zero = scale < std::numeric_limits<float>::min();
  scale = scale > largest ? largest : scale;
  const Vec shrink = zero ? Vec{} : 1.0f / scale;
  for (Index n = 0; n < size; ++n) s[n] *= shrink, norm += s[n] * s[n];
  for (int lane = 0; lane < kLanes; ++lane) norm[lane] = __builtin_sqrtf(norm[lane]);
  const Vec unit = norm == 0 ? Vec{} : 1.0f / norm;
  for (Index n = 0; n < size; ++n) s[n] *= unit;
  return scale * norm;
}

// out [capsules, size] = squash(s) or, if dv is not null, the gradient of s.
void Squash(const float* s, const float* dv, Range capsules, Index size, float* out) {
  const Scratch direction(size), tangent(size);
  for (Index first = capsules.begin; first < capsules.end; first += kLanes) {
    const Index count = std::min<Index>(kLanes, capsules.end - first);
    ToLanes(s + first * size, size, count, size, direction.at(0));
    const Vec length = Polar(direction.at(0), size), m = length < 1 ? length : 1.0f / length;
    const Vec large = 1.0f / (1.0f + m * m), small = m * m * large;
    if (dv) {
      ToLanes(dv + first * size, size, count, size, tangent.at(0));
      Vec along{};
      for (Index n = 0; n < size; ++n) along += direction[n] * tangent[n];
      const Vec gain = m * large, rest = length < 1 ? large : small;
      for (Index n = 0; n < size; ++n) {
        const Vec radial = direction[n] * along;
        direction[n] = gain * (tangent[n] - radial + 2.0f * rest * radial);
      }
    } else {
      for (Index n = 0; n < size; ++n) direction[n] *= length < 1 ? small : large;
    }
    FromLanes(direction.at(0), size, count, size, out + first * size);
  }
}
