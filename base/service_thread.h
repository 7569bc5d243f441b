// A thread of the library's own.
#pragma once

#include <pthread.h>

#include <absl/cleanup/cleanup.h>

#include <csignal>
#include <thread>
#include <utility>

namespace tally {

/// The thread gets no signals: those are meant for the program's. `name` has 15 letters at most.
template <typename Body>
void start_service_thread(const char* name, Body body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  thread.detach();
}

}  // namespace tally
