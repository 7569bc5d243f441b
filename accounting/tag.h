// Names that memory is attributed to. They nest, as the scopes that give them do.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace tally {

/// Never changes, so it may be read with no lock.
struct TagNode {
  const TagNode* parent = nullptr;
  std::string name;
  std::string path;  ///< The names from the outermost on, joined by slashes.
};

/// Null is no tag.
using Tag = const TagNode*;

/// Keeps every tag that it has given, as any block or history may still point to one.
/// Lock: the caller's.
class TagTree {
 public:
  Tag child(Tag parent, std::string_view name) {
    auto& siblings = children_[parent];
    auto found = siblings.find(name);
    if (found == siblings.end()) {
      const std::string own(name);
      found = siblings.emplace(own, TagNode{parent, own, parent ? parent->path + "/" + own : own})
                  .first;
    }
    return &found->second;
  }

 private:
  std::map<Tag, std::map<std::string, TagNode, std::less<>>> children_;
};

}  // namespace tally
