#include "process/process_allocator.h"

#include <atomic>
#include <cstdlib>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "backends/hip/hip_backend.h"
#include "process/exit_report.h"
#include "process/host/host_program.h"
#include "process/host/torch_streams.h"
#include "process/host/transports.h"
#include "process/native_lines.h"
#include "process/nccl.h"
#include "process/neighbours.h"
#include "process/torch_settings.h"
#include "traces/recorder.h"

namespace tally {
namespace {

// PyTorch enables peer access without telling a pluggable allocator.
std::atomic<bool> peers_are_reported = false;

std::shared_ptr<Backend> make_backend(DeviceType type) {
  if (type == DeviceType::kCuda) return make_cuda_backend();
  return type == DeviceType::kHip ? make_hip_backend() : make_cpu_backend();
}

std::atomic<StreamDirectory*> torch_streams = nullptr;

std::string object_to_pages() {
  std::string reason = nccl_objection_to_pages();
  if (reason.empty()) note_pages_for_transports();
  return reason;
}

HostProgram host_of_process() {
  review_transports();
  return {peers_are_reported, find_exporter(reviewed_expandable_segments()), object_to_pages,
          torch_streams};
}

void on_open(Allocator& allocator, const DeviceCache& cache, const Settings& settings) {
  if (!settings.headroom || settings.headroom->on(cache.driver().capacity) > 0)
    join_neighbours(allocator, cache);
  start_watching(allocator, cache.device(), settings);
}

void on_close(Allocator& allocator) {
  leave_neighbours(allocator);
  stop_watching(allocator);
}

}  // namespace

Allocator* start_process_allocator() {
  Hosting hosting = hosting_of_own_allocator();
  hosting.program = host_of_process;
  auto* const allocator = new Allocator(std::move(hosting), Settings{}.with_environment());
  finish_at_exit(*allocator);
  return allocator;
}

DeviceType decide_gpu_type() {
  return decided_gpu_type = choose_gpu_type(guess_gpu(), make_backend);
}

void prepare_for_capture(Allocator& allocator, Device device) {
  const bool has_pages = allocator.device(device).views.paging() != nullptr;
  if (has_pages && !review_nccl_before_capture()) allocator.configuration.review_modes();
}

StreamDirectory* serve_torch_streams() {
  StreamDirectory* const found = find_torch_streams();
  if (torch_streams.exchange(found) != found) process_allocator().configuration.review_modes();
  return found;
}

void promise_peer_reports() {
  peers_are_reported = true;
}

Hosting hosting_of_own_allocator() {
  return {.backend = make_backend,
          .gpu_type = [] { return choose_gpu_type(guess_gpu(), make_backend); },
          .program =
              [] {
                return HostProgram{false, find_exporter(reviewed_expandable_segments()),
                                   object_to_pages};
              },
          .program_version = review_transports,
          .open_trace = open_trace,
          .on_open = on_open,
          .on_failure = note_out_of_memory,
          .on_close = on_close,
          .ask_neighbours = ask_neighbours,
          .on_lines = want_native_lines};
}

}  // namespace tally
