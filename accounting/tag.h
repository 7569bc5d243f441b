// Names that memory is attributed to. They nest, as the scopes that give them do.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>

namespace tally {

/// A *region* is a named part of the memory whose blocks share no page with any others, so that it
/// can be paused. This points to the one copy of its name. Null is ordinary memory.
using Region = const std::string*;

/// Never changes, so it may be read with no lock.
struct TagNode {
  const TagNode* parent = nullptr;
  std::string name;
  std::string path;  ///< The names from the outermost on, joined by slashes.
  /// Where its blocks go. Null unless this tag, or one around it, enters a region.
  Region region = nullptr;
};

/// Null is no tag.
using Tag = const TagNode*;

/// The line of a program that has asked for a block. Never changes, and is never destroyed.
struct SiteNode {
  std::string file;  ///< Cut short, as for a message.
  int line = 0;
  std::string function;
  std::string module;   ///< The class of the innermost torch module that was running, if any.
  std::string path;     ///< That module's in its model, such as "encoder.layer.3.output".
  std::string library;  ///< The innermost line of the library that was called from there, if any.
  std::string text;     ///< Such as "train.py:88 in Linear".
  /// The site that stands for this one in every layer, if the path has numbers.
  const SiteNode* summed = nullptr;
};

/// Null is no known line.
using Site = const SiteNode*;

/// The site under which people are shown a block.
inline Site shown(Site site) {
  return site != nullptr && site->summed != nullptr ? site->summed : site;
}

/// Keeps every tag that it has given, as any block or history may still point to one.
/// Lock: the caller's.
class TagTree {
 public:
  /// Without a `region`, the tag has its parent's.
  Tag child(Tag parent, std::string_view name, Region region = nullptr) {
    if (region == nullptr && parent != nullptr) region = parent->region;
    auto& siblings = children_[{parent, region}];
    auto found = siblings.find(name);
    if (found == siblings.end()) {
      const std::string own(name);
      const std::string path = parent != nullptr ? parent->path + "/" + own : own;
      found = siblings.emplace(own, TagNode{parent, own, path, region}).first;
    }
    return &found->second;
  }

  /// A name means the same region under whichever tags it is entered.
  Region region(std::string_view name) { return &*regions_.emplace(name).first; }
  const std::set<std::string>& regions() const { return regions_; }

 private:
  using Siblings = std::map<std::string, TagNode, std::less<>>;

  std::map<std::pair<Tag, Region>, Siblings> children_;
  std::set<std::string> regions_;
};

}  // namespace tally
