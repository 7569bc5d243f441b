// Takes every allocator's locks around a fork, so that the child finds them open and consistent.
#pragma once

namespace tally {

class Allocator;

class ForkGuard {
 public:
  static void add(Allocator& allocator);
  static void remove(Allocator& allocator);

 private:
  static void before();
  static void after(bool in_child);
};

}  // namespace tally
