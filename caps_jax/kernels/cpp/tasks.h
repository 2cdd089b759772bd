// Spreads a handler's tasks over XLA's thread pool.

constexpr Index kWorthSharing = 1 << 19;  // multiplications

// Returns the number of tasks for this much work. Their number and size both grow as its root.
Index TasksFor(Index multiplications) {
  if (multiplications < kWorthSharing) return 1;
  const double tasks = std::sqrt(double(multiplications) / kWorthSharing);
  return std::min<Index>(2 * std::ceil(tasks / 2), 256);
}

// Spins briefly until done(). Routing makes several calls in quick succession, and waking a
// sleeping thread can take longer than a small call.
template <class Done>
void Linger(Done done) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!done() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// The tasks of one call. A late thread may hold the job after the call ends, and find no task.
class Job {
 public:
  Job(Index outer, Index inner, const std::function<void(Index, Index)>& task)
      : count_(outer * inner), inner_(inner), task_(&task) {}

  void Work() {
    for (Index n; (n = begun_++) < count_;) {
      try {
        (*task_)(n / inner_, n % inner_);
      } catch (const std::bad_alloc&) {
        out_of_memory_ = true;
      }
      if (++ended_ == count_) {
        const std::lock_guard<std::mutex> lock(mutex_);
        all_ended_.notify_one();
      }
    }
  }

  ffi::Error Wait() {
    const auto done = [this] { return ended_ == count_; };
    Linger(done);
    std::unique_lock<std::mutex> lock(mutex_);
    all_ended_.wait(lock, done);
    if (!out_of_memory_) return ffi::Error::Success();
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "caps_jax's CPU kernel ran out of memory");
  }

 private:
  const Index count_, inner_;
  const std::function<void(Index, Index)>* task_;
  std::atomic<Index> begun_{0}, ended_{0};
  std::atomic<bool> out_of_memory_{false};
  std::mutex mutex_;
  std::condition_variable all_ended_;
};

// The pool's threads that work on the latest job, and continue with the next if it comes soon.
class Helpers {
 public:
  void Offer(std::shared_ptr<Job> job, Index wanted, ffi::ThreadPool& pool) {
    std::unique_lock<std::mutex> lock(mutex_);
    latest_ = std::move(job), ++offers_;
    Index missing = wanted - count_;
    count_ = std::max(count_, wanted);
    lock.unlock();
    for (; missing > 0; --missing) pool.Schedule([this] { Help(); });
  }

 private:
  void Help() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (Index seen = -1; seen != offers_; lock.lock()) {
      const std::shared_ptr<Job> job = latest_;
      seen = offers_;
      lock.unlock();
      job->Work();
      Linger([&] { return offers_ != seen; });
    }
    --count_;
  }

  std::mutex mutex_;
  std::shared_ptr<Job> latest_;
  std::atomic<Index> offers_{0};
  Index count_ = 0;
};

Helpers& helpers = *new Helpers;  // Never freed: a thread may still spin at exit.

// Runs task(a, b) for a < outer and b < inner. The caller works too and waits only for tasks that
// have begun, so this cannot deadlock when the caller is itself a thread of a busy pool.
ffi::Error RunTasks(ffi::ThreadPool& pool, Index outer, Index inner,
                    const std::function<void(Index, Index)>& task,
                    Index multiplications = kWorthSharing) {
  const auto job = std::make_shared<Job>(outer, inner, task);
  const Index threads = std::min(outer * inner, pool.num_threads());
  if (threads > 1 && multiplications >= kWorthSharing) helpers.Offer(job, threads - 1, pool);
  job->Work();
  return job->Wait();
}
