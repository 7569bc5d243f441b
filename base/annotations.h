// Abseil's thread-safety annotations, with which Clang checks that each lock is held where it has
// to be. They go by our own names because the PyTorch adapter includes some of our headers, and is
// compiled on machines that have no Abseil.
#pragma once

#if __has_include(<absl/base/thread_annotations.h>)
#include <absl/base/thread_annotations.h>
#define TALLY_ANNOTATE(annotation) ABSL_##annotation
#else
#define TALLY_ANNOTATE(annotation)
#endif

#define TALLY_LOCKABLE TALLY_ANNOTATE(LOCKABLE)
#define TALLY_SCOPED_LOCKABLE TALLY_ANNOTATE(SCOPED_LOCKABLE)
#define TALLY_GUARDED_BY(lock) TALLY_ANNOTATE(GUARDED_BY(lock))
#define TALLY_REQUIRES(...) TALLY_ANNOTATE(EXCLUSIVE_LOCKS_REQUIRED(__VA_ARGS__))
#define TALLY_EXCLUDES(...) TALLY_ANNOTATE(LOCKS_EXCLUDED(__VA_ARGS__))
#define TALLY_ACQUIRES(...) TALLY_ANNOTATE(EXCLUSIVE_LOCK_FUNCTION(__VA_ARGS__))
#define TALLY_TRIES_TO_ACQUIRE(...) TALLY_ANNOTATE(EXCLUSIVE_TRYLOCK_FUNCTION(true, __VA_ARGS__))
#define TALLY_RELEASES(...) TALLY_ANNOTATE(UNLOCK_FUNCTION(__VA_ARGS__))

/// For the constructor of a class that unlocks for one scope. Abseil has no word for this: after
/// its UNLOCK_FUNCTION, the analysis does not expect the destructor to lock again.
#ifdef __clang__
#define TALLY_RELEASES_FOR_A_SCOPE(lock) __attribute__((release_capability(lock)))
#else
#define TALLY_RELEASES_FOR_A_SCOPE(lock)
#endif

/// For the code inside a lock type, and for a template that calls a lambda: the analysis cannot
/// pass the caller's locks through one. The lambda itself is still checked.
#define TALLY_NO_LOCK_ANALYSIS TALLY_ANNOTATE(NO_THREAD_SAFETY_ANALYSIS)
