// What the stand-in reports to the tests, and the copies that are still under way.
#pragma once

#include <ATen/ATen.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace stand_in {

// `kind` is "wait", "upload" or "assertion". __init__.py says what they mean.
using Listener = void (*)(const char* kind, const char* op);
inline Listener listener = nullptr;

inline void report(const char* kind, const std::string& op) {
  if (listener) listener(kind, op.c_str());
}

// A non-blocking copy to the host arrives only when the host next waits for the device. Until then
// its target has every bit set, which is NaN in a floating type.
class PendingDownloads {
 public:
  void delay(const at::Tensor& target) {
    if (!target.is_non_overlapping_and_dense()) return;
    auto* bytes = static_cast<char*>(target.data_ptr());
    const std::lock_guard lock(mutex_);
    copies_.push_back({target.storage(), bytes, {bytes, bytes + target.nbytes()}});
    std::fill_n(bytes, target.nbytes(), -1);
  }

  void deliver() {
    const std::lock_guard lock(mutex_);
    for (const Copy& copy : copies_) std::ranges::copy(copy.values, copy.target);
    copies_.clear();
  }

 private:
  struct Copy {
    at::Storage owner;
    char* target;
    std::vector<char> values;
  };
  std::mutex mutex_;
  std::vector<Copy> copies_;
};
inline auto& pending_downloads = *new PendingDownloads;  // never freed, as it may outlive Python

inline void wait_for_device(const std::string& op) {
  pending_downloads.deliver();
  report("wait", op);
}

}  // namespace stand_in
