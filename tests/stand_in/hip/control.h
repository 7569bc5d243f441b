// What a test can ask of the stand-in libamdhip64.so.7, beyond the HIP API itself.
//
// It is a thin layer over a private copy of the stand-in driver, so the rules and the violations
// are those of ../control.h, and a function here does what its namesake there does. On top of them:
// the granularity is 4 KiB, a misaligned size is out of memory, and `version` decides which
// functions and handles exist, how descriptors are imported and how the last error behaves. An
// event reads the stream that it was recorded on, in a wait from 5.7 on and in a query from 6.2 on:
// that stream must exist and, before 6.4, not be capturing.
// Lock: the stand-in's one lock. Any thread may call any function.
#pragma once

#pragma GCC visibility push(default)
#define __HIP_DISABLE_CPP_FUNCTIONS__  // NOLINT(bugprone-reserved-identifier): HIP's name
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tests/stand_in/control.h"

#pragma GCC visibility push(default)
namespace stand_in_hip {

/// Each has been reported of some release.
struct Faults {
  bool wide_unmap_breaks_address_free = false;     // one unmap over several handles
  bool early_release_breaks_address_free = false;  // a release while mapped
  bool release_frees_nothing = false;
  bool pages_stay_with_addresses = false;  // released pages go back only at the address-free
  bool access_rejects_sub_ranges = false;  // any that does not begin at the first mapping
  bool mappings_read_as_zeros = false;
  // Event queries and waits break another thread's global capture, whatever this thread's mode.
  bool queries_ignore_capture_mode = false;
  // True of every release, but a switch, because the waiting would hide an early reuse.
  bool mapping_waits_for_default_stream = false;
  bool pages_take_descriptors = false;
};

struct Config {
  int devices = 1;
  std::uint64_t memory = std::uint64_t{1} << 30;
  int version = 702;  // 7.2
  bool virtual_memory = true;
  bool exportable_pages = true;
  bool peers = true;
  Faults faults;
};

// Until the first reset, the variables of ../control.h apply, and STAND_IN_HIP_VERSION=602.
void reset(const Config& config = {});

void launch_fill(hipStream_t stream, std::uint64_t address, std::size_t bytes, std::uint8_t value);
void launch_check(hipStream_t stream, std::uint64_t address, std::size_t bytes, std::uint8_t value);
void launch_touch(hipStream_t stream, std::uint64_t address, std::size_t bytes);
void finish(hipStream_t stream);
void finish_all();
bool has_finished(hipEvent_t event);
void set_waits_block(bool block);
int blocked_threads();

// Calls have HIP's names.
void fail_call(std::string_view name, int nth, hipError_t error);
bool failure_armed();
void poison(hipError_t error);
std::uint64_t calls(std::string_view name);

std::uint64_t held_bytes(int device);
std::uint64_t pinned_bytes();
// Of pinned memory, by its base: whether the host sees what a device writes while its work goes on.
bool is_coherent(std::uint64_t base);
// Whether the device has had memory, a stream or an event. hipSetDevice alone costs nothing.
bool ever_used(int device);
stand_in::Outstanding outstanding();
std::vector<std::string> take_violations();

}  // namespace stand_in_hip
#pragma GCC visibility pop
