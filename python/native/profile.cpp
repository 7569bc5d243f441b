// The recording behind tallyalloc.profile().
#include <map>

#include "python/native/module.h"
#include "python/native/stacks.h"

namespace tally::python {
namespace {

using Kind = MemoryEvent::Kind;

/// Null for the events that a profile leaves out.
const char* name_of(Kind kind) {
  switch (kind) {
    case Kind::kAllocate:
      return "allocate";
    case Kind::kFree:
      return "free";
    case Kind::kRecordStream:
      return "record_stream";
    case Kind::kMove:
      return "move";
    case Kind::kGrow:
      return "grow";
    case Kind::kReturn:
      return "return";
    case Kind::kRelease:
      return "release";
    case Kind::kOutOfMemory:
      return "out_of_memory";
    default:
      return nullptr;
  }
}

class Recording final : public Observer {
 public:
  Recording(std::size_t most_events, bool with_stacks)
      : log_(most_events), stacks_(with_stacks ? Stacks::share() : nullptr) {
    bridge_.add_observer(*this);
  }

  ~Recording() override { detach(); }

  /// Gives each device's live blocks, as of its last event.
  nb::dict stop() {
    nb::dict live;
    for (const auto& entry : bridge_.snapshot().devices) {
      const Device device = entry.first;
      live[to_string(device).c_str()] = live_blocks(device, [&] { log_.close(device); });
    }
    detach();
    return live;
  }

  /// The events so far, how many came before those, and the stacks by number.
  nb::tuple contents() const {
    const EventLog::Contents contents = log_.contents();
    std::map<Tag, nb::object> tags;
    nb::list events;
    for (const auto& [it, time, thread, stack] : contents.entries) {
      nb::object& names = tags[it.tag];
      if (!names.is_valid()) names = names_of(it.tag);
      events.append(nb::make_tuple(time.count(), name_of(it.kind), to_string(it.device), it.address,
                                   it.size, it.requested, it.stream, it.pool, names, stack, thread,
                                   it.allocated, it.reserved));
    }
    return nb::make_tuple(events, contents.dropped, stacks_ ? stacks_->described() : nb::dict());
  }

  void observe(const MemoryEvent& given) noexcept override {
    if (name_of(given.kind) == nullptr) return;
    MemoryEvent event = given;
    if (event.address == 0) event.tag = bridge_.current_tag();
    const bool of_a_request = event.kind == Kind::kAllocate || event.kind == Kind::kOutOfMemory;
    log_.add(event, of_a_request && stacks_ != nullptr ? Stacks::taken() : 0);
  }

 private:
  void detach() {
    if (std::exchange(detached_, true)) return;
    bridge_.remove_observer(*this);
    if (stacks_ != nullptr) stacks_->stop();
  }

  Bridge& bridge_ = bridge();  // first, so that the log's mutex joins the library's fork guard
  EventLog log_;
  const std::shared_ptr<Stacks> stacks_;
  bool detached_ = false;
};

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<Recording>(module, "Recording")
      .def(nb::init<std::size_t, bool>())
      .def("stop", &Recording::stop)
      .def("contents", &Recording::contents);
}

}  // namespace tally::python
