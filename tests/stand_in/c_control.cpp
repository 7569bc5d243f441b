#include "tests/stand_in/c_control.h"

#include <stdexcept>
#include <utility>

#include "tests/stand_in/control.h"

void stand_in_finish(void* stream) {
  stand_in::finish(static_cast<CUstream>(stream));
}

void stand_in_finish_all() {
  stand_in::finish_all();
}

void stand_in_launch_fill(void* stream, uint64_t address, size_t bytes, uint8_t value) {
  stand_in::launch_fill(static_cast<CUstream>(stream), address, bytes, value);
}

void stand_in_launch_check(void* stream, uint64_t address, size_t bytes, uint8_t value) {
  stand_in::launch_check(static_cast<CUstream>(stream), address, bytes, value);
}

void stand_in_launch_touch(void* stream, uint64_t address, size_t bytes) {
  stand_in::launch_touch(static_cast<CUstream>(stream), address, bytes);
}

void stand_in_launch_read(void* stream, uint64_t address, size_t bytes) {
  stand_in::launch_read(static_cast<CUstream>(stream), address, bytes);
}

int64_t stand_in_calls(const char* name) {
  try {
    return static_cast<int64_t>(stand_in::calls(name != nullptr ? name : ""));
  } catch (const std::invalid_argument&) {
    return -1;
  }
}

int stand_in_fail_call(const char* name, int nth, int error) {
  try {
    stand_in::fail_call(name != nullptr ? name : "", nth, static_cast<CUresult>(error));
    return 0;
  } catch (const std::invalid_argument&) {
    return -1;
  }
}

uint64_t stand_in_total_calls() {
  return stand_in::total_calls();
}

uint64_t stand_in_blocking_calls() {
  return stand_in::blocking_calls();
}

void stand_in_shut_down() {
  stand_in::shut_down();
}

uint64_t stand_in_held_bytes(int device) {
  return stand_in::held_bytes(device);
}

uint64_t stand_in_pinned_bytes() {
  return stand_in::pinned_bytes();
}

uint64_t stand_in_allocation_at(uint64_t address) {
  return stand_in::physical(address).value_or(stand_in::Physical{}).allocation;
}

int stand_in_can_access(int device, uint64_t address, size_t bytes) {
  return stand_in::can_access(device, address, bytes) ? 1 : 0;
}

int stand_in_ever_had_context(int device) {
  return stand_in::ever_had_context(device) ? 1 : 0;
}

int stand_in_is_initialised() {
  return stand_in::is_initialised() ? 1 : 0;
}

int64_t stand_in_outstanding(const char* name) {
  const stand_in::Outstanding all = stand_in::outstanding();
  const std::pair<std::string_view, std::size_t> counts[] = {{"handles", all.handles},
                                                             {"mappings", all.mappings},
                                                             {"reservations", all.reservations},
                                                             {"segments", all.segments},
                                                             {"events", all.events}};
  for (const auto& [known, count] : counts) {
    if (name != nullptr && known == name) return static_cast<int64_t>(count);
  }
  return -1;
}

const char* stand_in_take_violations() {
  thread_local std::string text;
  text.clear();
  for (const std::string& violation : stand_in::take_violations()) {
    text.append(text.empty() ? "" : "\n").append(violation);
  }
  return text.c_str();
}
