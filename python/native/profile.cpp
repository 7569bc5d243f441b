// The recording behind tallyalloc.profile().
#include <map>

#include "accounting/event_reader.h"
#include "python/native/bindings.h"
#include "python/native/stacks.h"
#include "traces/history.h"

namespace tally::python {
namespace {

using Kind = MemoryEvent::Kind;

/// Null for the kinds that the event ring does not keep.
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
    case Kind::kStep:
      return "step";
    case Kind::kPause:

      return "pause";
    case Kind::kResume:
      return "resume";
    case Kind::kBringBack:
      return "bring_back";
    default:
      return nullptr;
  }
}

/// Runs on the thread that caused the event.
void add_tag_and_stack(EventRing::Entry& entry) noexcept {
  MemoryEvent& event = entry.event;
  if (event.address == 0) event.tag = bridge().scopes().current_tag();
  if (event.kind == Kind::kAllocate || event.kind == Kind::kOutOfMemory)
    entry.note = Stacks::taken();
}

class Recording {
 public:
  Recording(std::size_t most_events, bool with_stacks)
      : reader_(bridge().figures().ledger(), most_events, add_tag_and_stack),
        stacks_(with_stacks ? Stacks::share() : nullptr) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() { stop_stacks(); }

  void stop() {
    for (const auto& [device, tally] : bridge().figures().snapshot().devices) {
      at_end_[device] = layout_of(device, reader_.stopper_for(device));
    }
    reader_.stop();
    stop_stacks();
  }

  /// After stop().
  nb::bytes trace() const {
    EventReader::Contents contents = reader_.contents();
    // The ring does not tell a release that was asked for from any other.
    for (EventReader::Entry& it : contents.entries) {
      if (it.event.kind == Kind::kRelease) it.event.kind = Kind::kReleaseRequest;
    }
    std::string text = trace_header(at_end_.empty() || bridge().has_pages(at_end_.begin()->first));
    HistoryWriter(text).add_history(contents.entries, at_end_, 0, contents.dropped > 0);
    return nb::bytes(text.data(), text.size());
  }

  /// The events so far, how many came before those, and the stacks by number.
  nb::tuple contents() const {
    const EventReader::Contents contents = reader_.contents();
    std::map<Tag, nb::object> tags;
    std::map<Site, nb::object> sites;
    nb::list events;
    for (const auto& [it, time, thread, stack] : contents.entries) {
      nb::object& names = tags[it.tag];
      if (!names.is_valid()) names = names_of(it.tag);
      nb::object& site = sites[it.site];
      if (!site.is_valid()) site = fields_of(it.site);
      events.append(nb::make_tuple(time.count(), name_of(it.kind), to_string(it.device), it.address,
                                   it.size, it.requested, it.stream, it.pool, names,
                                   stacks_ ? stack : 0, thread, it.allocated, it.reserved, site));
    }
    return nb::make_tuple(events, contents.dropped, stacks_ ? stacks_->described() : nb::dict());
  }

 private:
  void stop_stacks() {
    if (stacks_ != nullptr && !std::exchange(stacks_stopped_, true)) stacks_->stop();
  }

  EventReader reader_;
  const std::shared_ptr<Stacks> stacks_;
  bool stacks_stopped_ = false;
  HistoryWriter::Layouts at_end_;  // each as of its device's last event
};

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<Recording>(module, "Recording")
      .def(nb::init<std::size_t, bool>())
      .def("stop", &Recording::stop)
      .def("trace", &Recording::trace)
      .def("contents", &Recording::contents);
}

}  // namespace tally::python
