#include "backends/cuda/graphs.h"

#include <absl/cleanup/cleanup.h>

#include <array>
#include <cstring>

#include "base/attempt.h"

namespace tally::cuda {
namespace {

struct CaptureInfo {
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData_st* edges = nullptr;
  std::size_t count = 0;
};

/// Nothing if the stream is not in a valid capture, or the driver cannot say.
std::optional<CaptureInfo> info_of(Driver& driver, Stream stream) {
  if (!driver.has(&Api::capture_info)) return {};
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CaptureInfo it;
  driver.call(&Api::capture_info, native(stream), &status, &it.id, &it.graph, &it.nodes, &it.edges,
              &it.count);
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? std::optional(it) : std::nullopt;
}

// The driver's own array of edges need not be aligned, so it is compared by the byte.
std::vector<GraphNode> full_dependencies(const CUgraphNode* nodes, const void* edges,
                                         std::size_t count) {
  constexpr std::array<char, 8> kFull{};
  std::vector<GraphNode> full;
  for (std::size_t i = 0; i < count; ++i) {
    if (edges == nullptr || std::memcmp(static_cast<const char*>(edges) + i * kFull.size(),
                                        kFull.data(), kFull.size()) == 0) {
      full.push_back(GraphNode{reinterpret_cast<std::uintptr_t>(nodes[i])});
    }
  }
  return full;
}

void drop_token(void* token) {
  delete static_cast<std::shared_ptr<void>*>(token);
}

}  // namespace

std::uint64_t capture_id(Driver& driver, int device, Stream stream) {
  const Driver::InContext scope(driver, device);
  return info_of(driver, stream).value_or(CaptureInfo{}).id;
}

// A *user object* passes to each clone and executable of its graph, and to each launch.
bool tie_to_graph(Driver& driver, int device, Stream stream, const std::shared_ptr<void>& token) {
  const Driver::Relaxed scope(driver, device);
  const std::optional<CaptureInfo> info = info_of(driver, stream);
  if (!info) return false;
  auto* const held = new std::shared_ptr<void>(token);
  absl::Cleanup drop = [held] { drop_token(held); };
  CUuserObject object = nullptr;
  driver.call(&Api::create_object, &object, held, &drop_token, 1U,
              unsigned{CU_USER_OBJECT_NO_DESTRUCTOR_SYNC});
  std::move(drop).Cancel();
  absl::Cleanup release = [&] { attempt([&] { driver.call(&Api::release_object, object, 1U); }); };
  driver.call(&Api::give_object, info->graph, object, 1U, unsigned{CU_GRAPH_USER_OBJECT_MOVE});
  std::move(release).Cancel();
  return true;
}

std::optional<CaptureTail> capture_tail(Driver& driver, int device, Stream stream) {
  if (!driver.has(&Api::dependencies)) return {};
  const Driver::InContext scope(driver, device);
  const std::optional<CaptureInfo> info = info_of(driver, stream);
  if (!info) return {};
  std::vector<GraphNode> full = full_dependencies(info->nodes, info->edges, info->count);
  const bool partly = full.size() < info->count;
  return CaptureTail{info->id, std::move(full), partly};
}

std::vector<GraphNode> dependencies_of(Driver& driver, int device, GraphNode node) {
  const Driver::InContext scope(driver, device);
  auto* const asked = reinterpret_cast<CUgraphNode>(node);
  // The count is not asked for by itself, as a call that takes no edge data may be refused.
  for (std::size_t room = 8;; room *= 4) {
    std::vector<CUgraphNode> nodes(room);
    std::vector<std::uint64_t> edges(room);
    std::size_t count = room;
    driver.call(&Api::dependencies, asked, nodes.data(),
                reinterpret_cast<CUgraphEdgeData_st*>(edges.data()), &count);
    if (count < room) return full_dependencies(nodes.data(), edges.data(), count);
  }
}

}  // namespace tally::cuda
