// What the Python extension links for itself, beside the bridge: counting and formatting that need
// no allocator, and so work for devices that tallyalloc does not serve.
#pragma once

#include "accounting/event_reader.h"
#include "accounting/summary.h"
#include "accounting/tracker.h"
#include "base/text.h"
