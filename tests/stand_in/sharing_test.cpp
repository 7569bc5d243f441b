#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <functional>

#include "tests/stand_in/fixture.h"

namespace stand_in::testing {
namespace {

constexpr auto kType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
constexpr unsigned int kShared = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING;

// Two processes with a driver each, neither of them dumpable, and a socket between them.
class Sharing : public StandIn {
 protected:
  void SetUp() override {
    StandIn::SetUp();
    prctl(PR_SET_DUMPABLE, 0);
  }

  void TearDown() override {
    join();
    prctl(PR_SET_DUMPABLE, 1);
    StandIn::TearDown();
  }

  void spawn(const std::function<void()>& body, const Config& config = {.devices = 2}) {
    int ends[2];
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    std::fflush(nullptr);
    child_ = fork();
    ASSERT_GE(child_, 0);
    socket_ = ends[child_ == 0 ? 0 : 1];
    close(ends[child_ == 0 ? 1 : 0]);
    if (child_ != 0) return;
    start(config);
    body();
    expect_violations("");
    std::fflush(nullptr);
    _exit(HasFailure() ? 1 : 0);
  }

  void join() {
    if (child_ <= 0) return;
    close(socket_);
    int status = -1;
    waitpid(std::exchange(child_, 0), &status, 0);
    EXPECT_EQ(status, 0);
  }

  // Returns once the other process has called it too.
  void meet() const {
    char byte = 0;
    EXPECT_EQ(send(socket_, &byte, 1, MSG_NOSIGNAL), 1);
    EXPECT_EQ(recv(socket_, &byte, 1, 0), 1);
  }

  // Sends `file` and closes it, or given -1 receives one.
  int pass(int file = -1) const {
    char byte = 0;
    iovec content{&byte, 1};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof file)] = {};
    msghdr message{.msg_iov = &content,
                   .msg_iovlen = 1,
                   .msg_control = control,
                   .msg_controllen = sizeof control};
    auto* const header = reinterpret_cast<cmsghdr*>(control);
    if (file < 0) {
      EXPECT_EQ(recvmsg(socket_, &message, 0), 1);
      std::memcpy(&file, CMSG_DATA(header), sizeof file);
      return file;
    }
    *header = {CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), &file, sizeof file);
    EXPECT_EQ(sendmsg(socket_, &message, MSG_NOSIGNAL), 1);
    return close(file);
  }

 private:
  pid_t child_ = 0;
  int socket_ = -1;
};

CUmemGenericAllocationHandle exportable_handle() {
  CUmemAllocationProp wanted = properties();
  wanted.requestedHandleTypes = kType;
  return new_handle(kPage, wanted);
}

int export_file(CUmemGenericAllocationHandle handle) {
  int file = -1;
  ok(cuMemExportToShareableHandle(&file, handle, kType, 0));
  return file;
}

CUresult try_import(CUmemGenericAllocationHandle& handle, int file) {
  return cuMemImportFromShareableHandle(&handle, reinterpret_cast<void*>(std::intptr_t{file}),
                                        kType);
}

CUmemGenericAllocationHandle import_and_close(int file) {
  CUmemGenericAllocationHandle handle = 0;
  ok(try_import(handle, file));
  close(file);
  return handle;
}

CUipcMemHandle ipc_handle(CUdeviceptr segment) {
  CUipcMemHandle handle{};
  ok(cuIpcGetMemHandle(&handle, segment));
  return handle;
}

CUdeviceptr open_segment(const CUipcMemHandle& handle) {
  CUdeviceptr address = 0;
  ok(cuIpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  return address;
}

TEST_F(Sharing, AnOpenedSegmentIsTheExportersMemory) {
  new_segment();
  const CUdeviceptr segment = new_segment();
  byte_at(segment) = 7;
  const CUipcMemHandle handle = ipc_handle(segment);
  EXPECT_EQ(std::memcmp(handle.reserved, ipc_handle(segment).reserved, sizeof handle), 0);
  spawn([&] {
    const CUdeviceptr opened = open_segment(handle);
    EXPECT_EQ(byte_at(opened), 7);
    EXPECT_EQ(held_bytes(0), 0U);
    EXPECT_EQ(open_segment(handle), opened);
    ok(cuIpcCloseMemHandle(opened));
    launch_fill(nullptr, opened, kPage, 9);
    finish_all();
    ok(cuIpcCloseMemHandle(opened));
    EXPECT_EQ(outstanding(), Outstanding{});
  });
  join();
  EXPECT_EQ(byte_at(segment + kPage - 1), 9);
  ok(cuMemFree(segment));
  EXPECT_EQ(held_bytes(0), kPage);
}

TEST_F(Sharing, EachSideOfAnIpcHandleKeepsToItsOwnCalls) {
  CUdeviceptr segment = new_segment();
  CUipcMemHandle handle = ipc_handle(segment);
  expect(cuIpcOpenMemHandle(&segment, handle, 0), 201, "ipc");
  expect(cuIpcCloseMemHandle(segment), 1, "ipc");
  spawn([&] {
    const CUdeviceptr opened = open_segment(handle);
    expect(cuMemFree(opened), 1, "dead-handle");
    expect(cuIpcGetMemHandle(&handle, opened), 1, "ipc");
    launch_touch(nullptr, opened, 1);
    expect(cuIpcCloseMemHandle(opened), 0, "in-use");
    expect(cuIpcCloseMemHandle(opened), 1, "ipc");
  });
}

TEST_F(Sharing, FreeingAnOpenSegmentIsCaughtAndEndsItsHandle) {
  CUdeviceptr segment = new_segment();
  const CUipcMemHandle handle = ipc_handle(segment);
  spawn([&] {
    open_segment(handle);
    meet();
    meet();
    expect(cuIpcOpenMemHandle(&segment, handle, 0), 1);
    expect(cuIpcOpenMemHandle(&segment, {}, 0), 1);
  });
  meet();
  expect(cuMemFree(segment), 0, "ipc");
  meet();
}

TEST_F(Sharing, AnotherDeviceOpensASegmentOnlyAsAPeer) {
  CUdeviceptr segment = new_segment();
  const CUipcMemHandle handle = ipc_handle(segment);
  spawn([&] {
    use_device(1);
    EXPECT_TRUE(can_access(1, open_segment(handle), kPage));
    start({.devices = 2, .peers = false});
    use_device(1);
    expect(cuIpcOpenMemHandle(&segment, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), 217);
  });
}

TEST_F(Sharing, AnImportFollowsTheUsualRulesAndOutlivesItsExporter) {
  spawn([&] {
    exportable_handle();
    const auto handle = exportable_handle();
    const CUdeviceptr page = map_page(handle);
    byte_at(page) = 7;
    pass(export_file(handle));
    ok(cuMemUnmap(page, kPage));
    ok(cuMemRelease(handle));
  });
  const int file = pass();
  join();
  const auto again = import_and_close(dup(file));
  const auto handle = import_and_close(file);
  const CUdeviceptr page = reserve();
  ok(cuMemMap(page, kPage, 0, handle, 0));
  EXPECT_FALSE(can_access(0, page, 1));
  ok(grant(page));
  EXPECT_EQ(byte_at(page), 7);
  EXPECT_EQ(held_bytes(0), 0U);
  launch_touch(new_stream(), page, 1);
  launch_touch(new_stream(), map_page(again), 1);
  expect_violations("race");
  int onward = -1;
  expect(cuMemExportToShareableHandle(&onward, handle, kType, 0), 1, "ipc");
}

TEST_F(Sharing, PagesStayHeldUntilTheLastDescriptorAndImporterAreGone) {
  spawn([&] {
    byte_at(map_page(import_and_close(pass()))) = 9;
    meet();
    meet();
  });
  const auto handle = exportable_handle();
  const CUdeviceptr page = map_page(handle);
  pass(export_file(handle));
  meet();
  EXPECT_EQ(byte_at(page), 9);
  ok(cuMemUnmap(page, kPage));
  ok(cuMemRelease(handle));
  EXPECT_EQ(held_bytes(0), kPage);
  meet();
  join();
  EXPECT_EQ(held_bytes(0), 0U);

  const auto second = exportable_handle();
  const int file = export_file(second);
  ok(cuMemRelease(second));
  EXPECT_EQ(held_bytes(0), kPage);
  ok(cuMemRelease(import_and_close(file)));
  EXPECT_EQ(held_bytes(0), 0U);
}

TEST_F(Sharing, ThousandsOfPagesNeedFewDescriptorsOnEitherSide) {
  constexpr std::size_t kPages = 3000;
  start({.memory = kPages * kPage});
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit few{256, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &few), 0);
  spawn([&] {
    const CUdeviceptr base = reserve(kPages * kPage);
    for (std::size_t index = 0; index < kPages; ++index) {
      const CUdeviceptr page = map_page(import_and_close(pass()), base + index * kPage);
      EXPECT_EQ(byte_at(page), index % 251);
      meet();
    }
  });
  const CUdeviceptr base = reserve(kPages * kPage);
  for (std::size_t index = 0; index < kPages; ++index) {
    const auto handle = exportable_handle();
    byte_at(map_page(handle, base + index * kPage)) = static_cast<std::uint8_t>(index % 251);
    pass(export_file(handle));
    meet();  // descriptors in flight count against the limit too
  }
  setrlimit(RLIMIT_NOFILE, &before);
}

TEST_F(Sharing, OnlyAnOpenExportedDescriptorIsImported) {
  CUmemGenericAllocationHandle handle = 0;
  const int file = export_file(exportable_handle());
  close(file);
  expect(try_import(handle, file), 1, "ipc");
  const int other = socket(AF_UNIX, SOCK_STREAM, 0);
  expect(try_import(handle, other), 1, "ipc");
  close(other);
}

TEST_F(Sharing, AskingForAFabricHandleIsRefusedWithoutBlame) {
  CUmemAllocationProp wanted = properties();
  wanted.requestedHandleTypes = static_cast<CUmemAllocationHandleType>(8);
  CUmemGenericAllocationHandle handle = 0;
  expect(cuMemCreate(&handle, kPage, &wanted, 0), 801);
}

TEST_F(Sharing, ARetainedHandleNeedsItsOwnRelease) {
  const auto handle = exportable_handle();
  const CUdeviceptr page = map_page(handle);
  CUmemGenericAllocationHandle retained = 0;
  expect(cuMemRetainAllocationHandle(&retained, &retained), 1);
  ok(cuMemRetainAllocationHandle(&retained, &byte_at(page + 1)));
  EXPECT_EQ(retained, handle);
  ok(cuMemUnmap(page, kPage));
  ok(cuMemRelease(handle));
  CUmemAllocationProp found{};
  ok(cuMemGetAllocationPropertiesFromHandle(&found, retained));
  EXPECT_EQ(found.requestedHandleTypes, kType);
  ok(cuMemRelease(retained));
  EXPECT_EQ(held_bytes(0), 0U);
}

TEST_F(Sharing, AnEventOrdersWorkAcrossProcessesInBothDirections) {
  const CUdeviceptr segment = new_segment();
  const CUipcMemHandle memory = ipc_handle(segment);
  CUevent event = nullptr;
  ok(cuEventCreate(&event, kShared));
  CUipcEventHandle handle{};
  ok(cuIpcGetEventHandle(&handle, event));
  launch_fill(nullptr, segment, kPage, 7);
  ok(cuEventRecord(event, nullptr));
  spawn([&] {
    const CUdeviceptr opened = open_segment(memory);
    ok(cuIpcOpenEventHandle(&event, handle));
    expect(cuEventQuery(event), 600);
    EXPECT_EQ(byte_at(opened), 0);
    ok(cuStreamWaitEvent(nullptr, event, 0));
    launch_check(nullptr, opened, kPage, 7);
    launch_fill(nullptr, opened, kPage, 9);
    ok(cuEventRecord(event, nullptr));
    expect(cuIpcGetEventHandle(&handle, event), 400, "ipc");
  });
  join();
  ok(cuEventSynchronize(event));
  EXPECT_EQ(byte_at(segment), 9);
}

TEST_F(Sharing, OnlyALiveInterprocessEventOpensAndOnlyElsewhere) {
  CUevent event = nullptr;
  CUipcEventHandle handle{};
  expect(cuEventCreate(&event, CU_EVENT_INTERPROCESS), 1, "argument");
  expect(cuIpcGetEventHandle(&handle, new_event()), 400, "ipc");
  ok(cuEventCreate(&event, kShared));
  ok(cuIpcGetEventHandle(&handle, event));
  expect(cuIpcOpenEventHandle(&event, handle), 201, "ipc");
  ok(cuEventDestroy(event));
  spawn([&] { expect(cuIpcOpenEventHandle(&event, handle), 1); });
}

}  // namespace
}  // namespace stand_in::testing
