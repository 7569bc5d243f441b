// The room on the host, read from the kernel's files as a scheduler or a container leaves them.
#include "base/host_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "base/text.h"

namespace tally {
namespace {

namespace fs = std::filesystem;

class HostRoom : public testing::Test {
 protected:
  HostRoom() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB"); }
  ~HostRoom() override { fs::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << "\n";
  }
  Bytes room() const { return available_host_memory(root_); }

 private:
  const fs::path root_ = fs::temp_directory_path() / concat("tallyalloc-host-room-", getpid());
};

TEST_F(HostRoom, InVersion2TheTightestOfTheGroupsAboveTheProcessCounts) {
  write("proc/self/mountinfo",
        "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate");
  write("proc/self/cgroup", "0::/slurm/job:7/task");
  write("sys/fs/cgroup/slurm/job:7/task/memory.max", "max");
  EXPECT_EQ(room(), 8000 * kKiB);
  write("sys/fs/cgroup/slurm/job:7/memory.max", "1000");
  write("sys/fs/cgroup/slurm/job:7/memory.current", "900");
  write("sys/fs/cgroup/slurm/job:7/memory.stat", "anon 600\ninactive_file 200\nactive_file 100");
  EXPECT_EQ(room(), 400);
  write("sys/fs/cgroup/slurm/job:7/task/memory.high", "300");
  EXPECT_EQ(room(), 300);
}

TEST_F(HostRoom, InVersion1TheMemoryControllersGroupCounts) {
  write("proc/self/mountinfo",
        "30 25 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "33 25 0:29 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "34 25 0:30 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory");
  write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  write("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1");
  write("sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes", "1000");
  write("sys/fs/cgroup/memory/slurm/job_7/memory.usage_in_bytes", "900");
  write("sys/fs/cgroup/memory/slurm/job_7/memory.stat", "inactive_file 1\ntotal_inactive_file 200");
  EXPECT_EQ(room(), 300);
}

TEST_F(HostRoom, AContainerSeesOnlyItsOwnPartOfTheHierarchy) {
  write("proc/self/mountinfo",
        "34 25 0:30 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory");
  write("proc/self/cgroup", "4:memory:/docker/abc/worker");
  write("sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit 700");
  EXPECT_EQ(room(), 700);
  write("sys/fs/cgroup/memory/worker/memory.limit_in_bytes", "500");
  EXPECT_EQ(room(), 500);
}

}  // namespace
}  // namespace tally
