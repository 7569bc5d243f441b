// What the Python extension links for itself, beside the bridge: counting and formatting that need
// no allocator, and so work for devices that tallyalloc does not serve.
#pragma once

#include "accounting/event_log.h"
#include "accounting/summary.h"
#include "accounting/text.h"
#include "accounting/tracker.h"
