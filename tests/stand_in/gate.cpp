#include "tests/stand_in/gate.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in::detail {
namespace {

bool switched_on(const char* variable) {
  const char* const text = std::getenv(variable);
  return text != nullptr && *text != '\0' && std::string_view{text} != "0";
}

Broken broken_named(std::string_view name) {
  constexpr std::array<std::string_view, 13> kNames{
      "",      "aliases", "overlap",    "queries", "release", "graphs", "imports",
      "peers", "copies",  "host_pages", "free",    "access",  "objects"};
  const auto* const found = std::ranges::find(kNames, name);
  if (found == kNames.end()) throw std::invalid_argument("STAND_IN_BROKEN names no fault");
  return static_cast<Broken>(found - kNames.begin());
}

Config config_from_environment() {
  Config config;
  if (const char* text = std::getenv("STAND_IN_DEVICES")) config.devices = std::stoi(text);
  if (const char* text = std::getenv("STAND_IN_MEMORY_MIB")) {
    config.memory = std::stoull(text) << 20;
  }
  if (const char* text = std::getenv("STAND_IN_COMPUTE_MAJOR")) {
    config.compute_major = std::stoi(text);
  }
  if (const char* text = std::getenv("STAND_IN_BROKEN")) config.broken = broken_named(text);
  config.graphs_keep_pages = switched_on("STAND_IN_GRAPHS_KEEP_PAGES");
  config.free_protects_work = switched_on("STAND_IN_FREE_PROTECTS_WORK");
  config.integrated = switched_on("STAND_IN_INTEGRATED");
  config.peers = !switched_on("STAND_IN_NO_PEERS");
  config.virtual_memory = !switched_on("STAND_IN_NO_VIRTUAL_MEMORY");
  return config;
}

// What outlives a reset.
struct Process {
  std::mutex mutex;
  std::condition_variable changed;
  std::unique_ptr<State> state = std::make_unique<State>(config_from_environment());
  std::uint64_t resets = 0;
  std::uint64_t last_id = 0;
  bool forked = false;
  bool exiting = false;
};

thread_local std::string_view current_function;
thread_local bool in_host_function = false;

void after_fork_in_child();

// Never destroyed: static destructors call the driver, and catching that is part of the job.
Process& process() {
  static Process* const instance = [] {
    pthread_atfork(nullptr, nullptr, after_fork_in_child);
    return new Process;
  }();
  return *instance;
}

void after_fork_in_child() {
  // The thread that held the lock, if any, does not exist here.
  std::construct_at(&process().mutex);
  process().forked = state().initialised;
}

[[noreturn]] void exit_with(int status, const std::vector<std::string>& violations) {
  for (const std::string& text : violations) {
    std::fprintf(stderr, "stand-in driver violation: %s\n", text.c_str());
  }
  // A child's buffers are copies of the parent's, and would be printed twice.
  if (!process().forked) std::fflush(nullptr);
  _exit(status);
}

[[gnu::destructor]] void report_untaken_violations() {
  const auto held = lock("exit");
  process().exiting = true;
  if (process().forked || state().violations.empty()) return;
  exit_with(kViolationStatus, state().violations);
}

bool is_api(std::string_view name) {
  return name.starts_with("cu") || name.starts_with("hip");
}

bool is_exported(const std::string& name) {
  return dlsym(RTLD_DEFAULT, name.c_str()) != nullptr ||
         dlsym(RTLD_DEFAULT, (name + "_v2").c_str()) != nullptr ||
         dlsym(RTLD_DEFAULT, (name + "_v3").c_str()) != nullptr;
}

std::string_view unversioned(std::string_view function) {
  if (function.ends_with("_v2") || function.ends_with("_v3")) function.remove_suffix(3);
  return function == "cuGraphInstantiate" ? "cuGraphInstantiateWithFlags" : function;
}

// Counts the call, runs its hook, and returns the failure that was armed for it.
CUresult announce(std::string_view function, std::unique_lock<std::mutex>& held) {
  CallRecord& record = state().calls[std::string{function}];
  const auto failure = record.failures.extract(++record.count);
  if (const std::function<void()> hook = record.hook) {
    held.unlock();
    hook();
    held = lock(function);
  }
  if (!failure.empty()) return failure.mapped();
  return state().decide ? state().decide(function) : CUDA_SUCCESS;
}

}  // namespace

State& state() {
  return *process().state;
}

std::unique_lock<std::mutex> lock(std::string_view function) {
  current_function = function;
  if (in_host_function) return {};
  return std::unique_lock{process().mutex};
}

void replace_state(const Config& config) {
  process().state = std::make_unique<State>(config);
  ++process().resets;
  process().forked = false;
  wake_blocked();
}

CallRecord& record_of(std::string_view function) {
  const std::string name{unversioned(function)};
  if (!state().calls.contains(name) && !(is_api(name) && is_exported(name))) {
    throw std::invalid_argument("the stand-in driver has no function " + name);
  }
  return state().calls[name];
}

CUresult run_call(std::string_view function, Needs needs, const std::function<CUresult()>& body) {
  ++call_depth;
  const auto leave = [](int* depth) { --*depth; };
  const std::unique_ptr<int, decltype(leave)> inside(&call_depth, leave);
  function = unversioned(function);
  auto held = lock(function);
  if (process().forked) {
    exit_with(kForkStatus, {"fork: " + std::string{function} + ": called in a forked child"});
  }
  if (in_host_function) {
    violation("callback", "called from a host function");
    return CUDA_ERROR_NOT_PERMITTED;
  }
  // The kernels of control.h and the runtime's housekeeping come this way too, but do not count.
  const CUresult injected = is_api(function) ? announce(function, held) : CUDA_SUCCESS;
  try {
    require(!state().shut_down, "shutdown", "the driver has shut down", CUDA_ERROR_DEINITIALIZED);
    require(needs == Needs::kNothing || state().initialised, "context", "cuInit has not run",
            CUDA_ERROR_NOT_INITIALIZED);
    if (needs == Needs::kGpu && state().sticky != CUDA_SUCCESS) return state().sticky;
    return injected != CUDA_SUCCESS ? injected : body();
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
}

void block_until(const std::function<bool()>& ready) {
  const auto was_reset = [resets = process().resets] { return process().resets != resets; };
  const auto waiter = state().blocked.insert(state().blocked.end(), [&] {
    return state().shut_down || state().sticky != CUDA_SUCCESS || ready();
  });
  std::unique_lock held{process().mutex, std::adopt_lock};
  process().changed.wait(held, [&] { return was_reset() || (*waiter)(); });
  held.release();
  refuse_if(was_reset(), CUDA_ERROR_DEINITIALIZED);
  state().blocked.erase(waiter);
  refuse_if(state().shut_down, CUDA_ERROR_DEINITIALIZED);
  refuse_if(state().sticky != CUDA_SUCCESS, state().sticky);
}

void wake_blocked() {
  process().changed.notify_all();
}

void without_lock(const std::function<void()>& body) {
  const std::uint64_t resets = process().resets;
  process().mutex.unlock();
  body();
  process().mutex.lock();
  refuse_if(process().resets != resets, CUDA_ERROR_DEINITIALIZED);
}

void run_host_function(const std::function<void()>& function) {
  const std::string_view caller = current_function;
  const bool nested = std::exchange(in_host_function, true);
  function();
  in_host_function = nested;
  current_function = caller;
}

void violation(std::string_view tag, std::string_view what) {
  state().violations.push_back(
      std::string{tag}.append(": ").append(current_function).append(": ").append(what));
  // Another library's destructor can run after the report, and then nobody is left to take this.
  if (process().exiting) exit_with(kViolationStatus, state().violations);
}

void misuse(CUresult result, std::string_view tag, std::string_view what) {
  violation(tag, what);
  throw Refusal{result};
}

std::uint64_t fresh_id() {
  return ++process().last_id;
}

std::string describe(CUdeviceptr address, std::uint64_t bytes) {
  std::ostringstream text;
  text << bytes << " bytes at 0x" << std::hex << address;
  return text.str();
}

}  // namespace stand_in::detail
