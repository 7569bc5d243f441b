// control.h in plain C, for Python's ctypes. Each function does what its namesake there does.
// Invariant: none of them throws, calls cuInit, or counts as a call.
// Lock: every function takes the stand-in's one lock, and any thread may call it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

// A stream is a CUstream. Null is the legacy stream of the calling thread's current context.
void stand_in_finish(void* stream);
void stand_in_finish_all(void);
void stand_in_launch_fill(void* stream, uint64_t address, size_t bytes, uint8_t value);
void stand_in_launch_check(void* stream, uint64_t address, size_t bytes, uint8_t value);
void stand_in_launch_touch(void* stream, uint64_t address, size_t bytes);
void stand_in_launch_read(void* stream, uint64_t address, size_t bytes);

// Both return -1 for a name that is no function of the driver.
int64_t stand_in_calls(const char* name);
// Returns 0 once the failure is armed, and -1 also if nth is below 1.
int stand_in_fail_call(const char* name, int nth, int error);
uint64_t stand_in_total_calls(void);
uint64_t stand_in_blocking_calls(void);
void stand_in_shut_down(void);

uint64_t stand_in_held_bytes(int device);
uint64_t stand_in_pinned_bytes(void);
// Physical::allocation, or 0 where nothing is mapped.
uint64_t stand_in_allocation_at(uint64_t address);
int stand_in_can_access(int device, uint64_t address, size_t bytes);
int stand_in_ever_had_context(int device);
int stand_in_is_initialised(void);
// The name is handles, mappings, reservations, segments or events. Returns -1 for any other.
int64_t stand_in_outstanding(const char* name);

// One violation a line, or "". The text lasts until the same thread calls this again.
const char* stand_in_take_violations(void);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop
