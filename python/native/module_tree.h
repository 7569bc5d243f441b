// Where each torch module is in its model. Python tells it of every submodule, so that an
// allocation can find a path without the GIL. A module is known by its address.
// Lock: the caller's.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace tally::python {

class ModuleTree {
 public:
  using Id = std::uintptr_t;

  /// Changes whenever a path may have. It can be read with no lock.
  std::atomic<std::uint64_t> version = 0;

  /// A module keeps its first parent while that lives: a slice of a ModuleList is a second one.
  void add(Id parent, const std::string& name, Id child) {
    std::vector<Link>& links = nodes_[child].parents;
    if (std::ranges::count(links, parent, &Link::parent) > 0) return;
    if (links.empty()) ++version;
    links.push_back({parent, name});
    nodes_[parent].children.insert(child);
  }

  void remove(Id module) {
    const auto gone = nodes_.extract(module);
    if (!gone) return;
    for (const Link& it : gone.mapped().parents) {
      if (it.parent != module) nodes_.at(it.parent).children.erase(module);
      ++version;
    }
    for (const Id child : gone.mapped().children) {
      if (child == module) continue;
      std::vector<Link>& links = nodes_.at(child).parents;
      if (links.front().parent == module) ++version;
      std::erase_if(links, [&](const Link& it) { return it.parent == module; });
    }
  }

  /// Such as "encoder.layer.3". With `summed`, each number is a star.
  std::string path_of(Id module, bool summed) const {
    std::string path;
    // A model may refer to itself.
    for (std::unordered_set<Id> passed{module};
         nodes_.contains(module) && !nodes_.at(module).parents.empty();) {
      const Link& link = nodes_.at(module).parents.front();
      module = link.parent;
      if (!passed.insert(module).second) break;
      const bool is_number = link.name.find_first_not_of("0123456789") == std::string::npos;
      path.insert(0, (summed && is_number ? "*" : link.name) + (path.empty() ? "" : "."));
    }
    return path;
  }

 private:
  struct Link {
    Id parent = 0;
    std::string name;
  };
  struct Node {
    std::vector<Link> parents;
    std::unordered_set<Id> children;
  };

  std::unordered_map<Id, Node> nodes_;
};

}  // namespace tally::python
