/* The C ABI for allocator instances: the process-wide one, and those of a runtime's own.
 * Devices, streams, statuses and tally_last_error are those of tallyalloc.h, and a function does
 * what its namesake there does. All are thread-safe. See docs/cpp.md. */
#ifndef TALLYALLOC_INSTANCE_H_
#define TALLYALLOC_INSTANCE_H_

#include <tallyalloc/tallyalloc.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A cache with its own memory, settings and ledger. */
typedef struct tally_allocator tally_allocator;

/* The one behind the functions of tallyalloc.h, PyTorch and CuPy. */
TALLY_API tally_status tally_process_allocator(tally_allocator** allocator);

/* `settings` go on top of TALLYALLOC_CONF, less its `trace`. Calls no driver. */
TALLY_API tally_status tally_allocator_create(tally_allocator** allocator, const char* settings);

/* Waits for the streams and returns the idle memory; live blocks are never returned. It has to be
 * the last call, and is refused while a pool exists. Null does nothing. */
TALLY_API tally_status tally_allocator_destroy(tally_allocator* allocator);

TALLY_API tally_status tally_allocator_allocate(tally_allocator* allocator, void** pointer,
                                                size_t size, size_t alignment, int type, int index,
                                                void* stream);

/* For a free: the stream that the block was allocated on, which must still exist. */
#ifdef __cplusplus
#define TALLY_OWN_STREAM (reinterpret_cast<void*>(UINTPTR_MAX))
#else
#define TALLY_OWN_STREAM ((void*)UINTPTR_MAX)
#endif

/* `type` and `index` only say where to look first, and either may be TALLY_ALL. */
TALLY_API tally_status tally_allocator_deallocate(tally_allocator* allocator, void* pointer,
                                                  int type, int index, void* stream);

/* Unlike its namesake, it refuses memory that is in no live block of `allocator`. */
TALLY_API tally_status tally_allocator_record_stream(tally_allocator* allocator, void* pointer,
                                                     void* stream);

/* Sees to it that `size` idle bytes lie side by side, ready for `stream`. Only a full or strict
 * release, a limit or a shortage takes them away. */
TALLY_API tally_status tally_allocator_reserve(tally_allocator* allocator, size_t size, int type,
                                               int index, void* stream);

TALLY_API tally_status tally_allocator_release(tally_allocator* allocator, int type, int index);
/* For a host that has just dropped much, such as a model. Returns idle memory as a strict release
 * does, unless a graph is being captured or the job has been taking such memory again at once. */
TALLY_API tally_status tally_allocator_trim(tally_allocator* allocator, int type, int index);
TALLY_API tally_status tally_allocator_configure(tally_allocator* allocator, const char* settings);
TALLY_API tally_status tally_allocator_enable_peer(tally_allocator* allocator, int type, int device,
                                                   int peer);
TALLY_API tally_status tally_allocator_get_figures(tally_allocator* allocator, int type, int index,
                                                   tally_figures* figures, size_t size);

/* A region's name means the same to all instances, and each pauses its own blocks. */
TALLY_API tally_status tally_allocator_push_region(tally_allocator* allocator, const char* name);
TALLY_API tally_status tally_allocator_pause(tally_allocator* allocator, const char* region,
                                             int keep, uint64_t* moved);
TALLY_API tally_status tally_allocator_resume(tally_allocator* allocator, const char* region,
                                              uint64_t* moved);
TALLY_API tally_status tally_allocator_bring_back(tally_allocator* allocator, uint64_t* moved);

/* ---- Graph capture ---- */

/* Memory of one GPU that stays at its addresses, and that no other request gets. */
typedef struct tally_pool tally_pool;

TALLY_API tally_status tally_pool_create(tally_pool** pool, tally_allocator* allocator, int type,
                                         int index);

/* Call it once the pool's graphs will not be launched again, and their launches have ended. Its
 * idle memory goes back, and live blocks stay valid. Refused during its capture. Null does nothing.
 */
TALLY_API tally_status tally_pool_destroy(tally_pool* pool);

/* Call them on one thread: before the capture of `stream` begins, and after it has ended. In
 * between, the pool serves what that thread allocates on its GPU, and what any thread allocates on
 * `stream`. A pool has one capture at a time. */
TALLY_API tally_status tally_pool_begin_capture(tally_pool* pool, void* stream);
TALLY_API tally_status tally_pool_end_capture(tally_pool* pool);

#ifdef __cplusplus
}
#endif

#endif /* TALLYALLOC_INSTANCE_H_ */
