#pragma once

#include <string>

namespace tally {

/// A vendor's versions, such as "13.0". Empty for a back end that was not built, or a library that
/// is absent.
struct VendorVersions {
  std::string built;
  std::string running;
};

}  // namespace tally
