/* The C ABI of libtallyalloc.so: one allocator and one ledger for the whole process.
 * Every function is thread-safe. A stream is a cudaStream_t, CUstream or hipStream_t, and is
 * ignored for ordinary host memory. Loading the library calls no driver. See docs/c-api.md. */
#ifndef TALLYALLOC_TALLYALLOC_H_
#define TALLYALLOC_TALLYALLOC_H_

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TALLY_API __attribute__((visibility("default")))

typedef enum tally_status {
  TALLY_OK = 0,
  TALLY_OUT_OF_MEMORY = 1,
  TALLY_INVALID_ARGUMENT = 2,
  TALLY_INVALID_POINTER = 3, /* A double free, or a pointer that is not tallyalloc's. */
  TALLY_BAD_SETTING = 4,
  TALLY_CAPTURING = 5, /* The stream is being captured into a graph. */
  TALLY_NO_DEVICE = 6, /* No such device, no driver, or a back end that was not built. */
  TALLY_FORKED = 7,    /* A GPU was asked for in a forked child. */
  TALLY_DRIVER_ERROR = 8
} tally_status;

/* A device is a type and an index. */
enum {
  TALLY_CUDA = 0,
  TALLY_HIP = 1,
  TALLY_CPU = 2,    /* Index 0 is ordinary host memory. */
  TALLY_PINNED = 1, /* The index, under TALLY_CPU, of pinned host memory. */
  TALLY_ALL = -1    /* As a type or an index, where a function acts on several devices. */
};

/* ---- As PyTorch's CUDAPluggableAllocator takes them ----
 * `device` is an index among the process's own GPUs: CUDA's, or HIP's as docs/hip.md says. */

/* PyTorch does not check for null, so a failure is thrown as a C++ std::runtime_error. From C, use
 * tally_allocate. A size of 0 gives null. */
TALLY_API void* tally_malloc(size_t size, int device, void* stream);

/* Frees behind the work queued on `stream`. Null does nothing. A failure is printed on standard
 * error and kept for tally_last_error, never thrown. `size` is not needed. */
TALLY_API void tally_free(void* pointer, size_t size, int device, void* stream);

/* Delays the reuse of the block that holds `pointer` until `stream` has passed its free. The stream
 * must live until that free. Memory that is not tallyalloc's is ignored, as PyTorch passes such
 * pointers too. A failure is printed as well as returned. */
TALLY_API tally_status tally_record_stream(void* pointer, void* stream);

/* Waits for the known streams, and returns all idle memory of all devices. During a graph capture
 * it returns at once, and the release runs afterwards. */
TALLY_API tally_status tally_release(void);

/* ---- For C ---- */

/* `alignment` is a power of two, or 0 for the least: 64 on the CPU, otherwise 512. `*pointer` is
 * null after a failure, and for a size of 0. */
TALLY_API tally_status tally_allocate(void** pointer, size_t size, size_t alignment, int type,
                                      int index, void* stream);

/* If `stream` is not the one that the block was allocated on, order it after that one first. */
TALLY_API tally_status tally_deallocate(void* pointer, void* stream);

/* tally_release for some devices. */
TALLY_API tally_status tally_release_device(int type, int index);

/* Lets GPU `device` reach the blocks of GPU `peer`, present and future. The first takes indices as
 * tally_malloc does; the second is for a process that uses both CUDA and HIP. */
TALLY_API tally_status tally_enable_peer(int device, int peer);
TALLY_API tally_status tally_enable_peer_access(int type, int device, int peer);

/* Changes all the settings in "key=value,key=value", or none, on top of TALLYALLOC_CONF. */
TALLY_API tally_status tally_configure(const char* settings);

/* These two give null after a failure. The text is valid until the thread next calls the function.
 */
TALLY_API const char* tally_settings(void);
/* "pages: WHY" or "segments: WHY". Opens the device. */
TALLY_API const char* tally_mode(int type, int index);

/* In bytes, down to `returned_ever`. Later versions only add fields at the end. */
typedef struct tally_figures {
  uint64_t requested; /* Live blocks, as they were asked for. */
  uint64_t allocated; /* Live blocks, rounded up. */
  uint64_t pending;   /* Freed blocks that wait for another stream or a capture. */
  uint64_t reserved;  /* Held from the device. */
  uint64_t peak_requested;
  uint64_t peak_allocated;
  uint64_t peak_reserved;
  uint64_t freed_since_release; /* As requested: what the threshold is compared with. */
  uint64_t allocated_ever;
  uint64_t freed_ever;
  uint64_t returned_ever; /* Given back to the device. */
  uint64_t allocations;
  uint64_t frees;
  uint64_t releases;
  uint64_t releases_deferred; /* Put off by a capture. They count again when they run. */
  uint64_t releases_skipped;  /* Due releases that the adaptive policy left out. */
  uint64_t pages_moved;
  uint64_t out_of_memory_errors;
  /* In bytes again. These blocks count as allocated, and take nothing that is reserved. */
  uint64_t paused;
  uint64_t overflowed; /* In host memory. */
  uint64_t peak_overflowed;
} tally_figures;

/* The sum over the chosen devices at one instant. `size` is sizeof(tally_figures). */
TALLY_API tally_status tally_get_figures(int type, int index, tally_figures* figures, size_t size);

/* Lowers the peaks to the present levels. */
TALLY_API tally_status tally_reset_peaks(int type, int index);

/* Zeroes the fields from `allocated_ever` to `out_of_memory_errors`. */
TALLY_API tally_status tally_reset_totals(int type, int index);

/* A table of the devices and their types, coloured on a terminal unless NO_COLOR is set. */
TALLY_API tally_status tally_print_summary(FILE* file);

/* ---- Who holds the memory ---- */

/* Until the matching pop, this thread's allocations are attributed to `name`, inside the tags that
 * it has open. Each distinct tag is kept for the life of the process. In C++ see tag.h. */
TALLY_API tally_status tally_push_tag(const char* name);
TALLY_API tally_status tally_pop_tag(void);

/* The live blocks of one tag on one device. Later versions only add fields at the end. */
typedef struct tally_holder {
  int type;
  int index;
  const char* tag; /* Such as "train/optimizer", or "" for none. Valid for ever. */
  uint64_t requested;
  uint64_t blocks;
} tally_holder;
typedef void (*tally_holder_visitor)(const tally_holder* holder, void* context);

/* Visits each chosen device's holders, the largest first, with no lock held. */
TALLY_API tally_status tally_visit_holders(int type, int index, tally_holder_visitor visit,
                                           void* context);

/* ---- Pausing and overflow (docs/pausing.md) ----
 * The last three act on every GPU in use, or else on host memory. They wait for the device, and set
 * `*moved`, if that is not null, to the bytes of the live blocks moved. */

/* Pushes a tag whose blocks share no page with others. tally_pop_tag ends it. Fails if a device in
 * use cannot have pages; for one that comes into use later, the first allocation does. */
TALLY_API tally_status tally_push_region(const char* name);

/* Gives the region's device memory back, and keeps its addresses. The contents wait in host memory;
 * if `keep` is 0, only those of blocks up to 1 MiB. Null means all memory that is on pages. If it
 * takes less than expected, the cause is printed. After a failure nothing has changed. */
TALLY_API tally_status tally_pause(const char* region, int keep, uint64_t* moved);

/* Null means all that is paused. After a failure it stays paused, and this may be tried again. */
TALLY_API tally_status tally_resume(const char* region, uint64_t* moved);

/* Moves the blocks that have overflowed to the device, as far as there is room. */
TALLY_API tally_status tally_bring_back(uint64_t* moved);

/* ---- Hearing of releases ---- */

/* Later versions only add fields at the end. */
typedef struct tally_release_report {
  int type;
  int index;
  uint64_t returned; /* So far. Memory whose work is unfinished follows at later calls. */
  uint64_t reserved; /* What is still held. */
} tally_release_report;
typedef void (*tally_release_callback)(const tally_release_report* report, void* context);

/* The callback runs after each release, on the thread that ran it, with no lock held. A release
 * that it causes itself is not reported. `id` may be null. */
TALLY_API tally_status tally_add_release_callback(tally_release_callback callback, void* context,
                                                  uint64_t* id);
/* A release that another thread is reporting at this moment may still reach the callback. */
TALLY_API tally_status tally_remove_release_callback(uint64_t id);

/* ---- Diagnosis ---- */

/* The message of this thread's latest failure, or "". Valid until its next failure. */
TALLY_API const char* tally_last_error(void);

/* Such as "0.1.0". */
TALLY_API const char* tally_version(void);

#ifdef __cplusplus
}
#endif

#endif /* TALLYALLOC_TALLYALLOC_H_ */
