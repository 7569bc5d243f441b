// What keeps a holder's blocks alive. Only the host language can know.
#pragma once

#include <string>
#include <vector>

#include "backends/types.h"

namespace tally {

struct Keeper {
  std::string text;  ///< Such as "`results` in `main`". Empty if none was found.
  /// The blocks are parameters, gradients or an optimizer's state, which come once and stay.
  bool is_model_state = false;
};

/// Gives a keeper for each list of blocks, or nothing at all. It is called with no lock held.
using KeeperFinder = std::vector<Keeper> (*)(const std::vector<std::vector<Address>>& samples);

}  // namespace tally
