// Settings are refused with a clear error, or read back from their own text unchanged.
#include "allocator/settings.h"

#include "base/error.h"
#include "process/host/torch_conf.h"
#include "tests/fuzz/targets.h"

namespace tally::fuzz {
namespace {

void check_torch_conf(std::string_view text) {
  const TorchConf conf = parse_torch_conf(text);
  for (const auto& [key, value] : conf) {
    promise(key == lower(trim_blanks(key)) && value == lower(trim_blanks(value)),
            "PyTorch's keys and values are bare and in lower case");
  }
  promise(expandable_segments(conf).has_value() == conf.contains("expandable_segments"),
          "expandable_segments is found where it is given");
}

}  // namespace

void settings_text(std::string_view text) {
  check_torch_conf(text);
  Settings settings;
  try {
    settings = settings.with(text);
  } catch (const Error& error) {
    promise(error.code() == Errc::kBadSetting, "a refusal is a bad setting");
    return check_message(error.what());
  }
  promise(Settings{}.with(settings.text()) == settings, "settings read back from their text");
  promise(settings.with(text) == settings, "setting twice is setting once");
  promise(settings.limit.on(80 * kGiB) <= 80 * kGiB || settings.limit.share == 0,
          "a fraction is no more than the device");
  promise(settings.trace.find('\0') == std::string::npos, "a trace's path is the one opened");
}

}  // namespace tally::fuzz
