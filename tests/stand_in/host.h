// What the stand-in needs of the operating system wherever it calls it.
// Invariant: a Descriptor is the only owner of its number.
// Lock: none.
#pragma once

#include <sys/random.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>

namespace stand_in::detail {

// A failure of the host must not pass for behaviour of the driver.
inline void host_must(bool succeeded, const char* what) {
  if (succeeded) return;
  std::perror((std::string{"stand-in driver: "} + what).c_str());
  std::abort();
}

// A name that no other process has, even one with the same id in another namespace. Never 0.
inline std::uint64_t random_token() {
  std::uint64_t token = 0;
  host_must(getrandom(&token, sizeof token, 0) == sizeof token, "getrandom");
  return token | 1;
}

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (valid()) close(number_);
  }

  bool valid() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

}  // namespace stand_in::detail
