// The checks of what the allocator does beside work and captures that it was never told of. They
// rest on things that no vendor promises, so only the real driver can settle them.
#pragma once

#include "command/doctor/checks.h"

namespace tally::doctor {

Finding check_waits(const Subject& subject);
Finding check_receive(const Subject& subject);
Finding check_library(const Subject& subject);

}  // namespace tally::doctor
