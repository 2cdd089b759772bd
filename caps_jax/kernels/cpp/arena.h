// Working memory for a task. Tasks are short, so malloc would take a tenth of their time.
#pragma once

#include <cstddef>
#include <functional>
#include <new>
#include <vector>

namespace caps {

// A per-thread bump allocator, which resets once all its allocations have been freed.
class Arena {
 public:
  static Arena& Local() {
    thread_local Arena arena;
    return arena;
  }

  ~Arena() { operator delete(block_, kAlignment); }

  void* Take(size_t bytes) {
    if (used_ + bytes >= kSize) return operator new(bytes, kAlignment);
    char* piece = block_ + used_;
    used_ += (bytes + 63) / 64 * 64, ++pieces_;
    return piece;
  }

  void GiveBack(void* piece) {
    const std::less<void*> below;
    if (below(piece, block_) || !below(piece, block_ + kSize)) {
      operator delete(piece, kAlignment);
    } else if (--pieces_ == 0) {
      used_ = 0;
    }
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kSize = 0;  // The sanitizer then sees each allocation separately.
#else
  static constexpr size_t kSize = 4 << 20;
#endif
  static constexpr std::align_val_t kAlignment{64};
  char* const block_ = static_cast<char*>(operator new(kSize, kAlignment));
  size_t used_ = 0, pieces_ = 0;
};

template <class T>
struct InArena {
  using value_type = T;
  InArena() = default;
  template <class Other>
  InArena(InArena<Other>) {}
  T* allocate(size_t n) { return static_cast<T*>(Arena::Local().Take(n * sizeof(T))); }
  void deallocate(T* piece, size_t) { Arena::Local().GiveBack(piece); }
  bool operator==(InArena) const { return true; }
  bool operator!=(InArena) const { return false; }
};

// A vector in the thread's arena. It must not outlive the task that made it.
template <class T>
using List = std::vector<T, InArena<T>>;

}  // namespace caps
