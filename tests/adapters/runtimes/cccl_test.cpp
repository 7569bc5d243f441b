// The memory resource and the Thrust allocator. It is built against CCCL 3.0, and again against RMM
// and the later CCCL that comes with it.
#include <tallyalloc/cccl.h>
#include <tallyalloc/thrust.h>
#include <thrust/memory.h>
#include <thrust/system/cuda/execution_policy.h>

#include <cuda/version>
#include <utility>

#include "tests/adapters/runtimes/on_runtime.h"

#ifdef TALLY_HAVE_RMM
#include <tallyalloc/rmm.h>

#include <rmm/device_buffer.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/resource_ref.hpp>

// librmm.so has NVIDIA's runtime linked into it, which cannot run on the stand-in driver. This is
// the one use that a device_buffer makes of it, and the definition here is found before RMM's.
rmm::cuda_device_id rmm::get_current_cuda_device() {
  int device = -1;
  runtime_test::ok(cudaGetDevice(&device));
  return cuda_device_id(device);
}
#endif

namespace runtime_test {
namespace {

using cuda::mr::device_accessible;
using cuda::mr::host_accessible;
using tally::DeviceResource;

// Each goes through the type-erased reference of the CCCL at hand.
#if CCCL_VERSION < 3001000
static_assert(cuda::mr::resource_with<DeviceResource, device_accessible>);
static_assert(cuda::mr::async_resource_with<DeviceResource, device_accessible>);
using Ref = cuda::mr::async_resource_ref<device_accessible>;

void* allocate(Ref ref, cudaStream_t stream, std::size_t alignment = 256) {
  return ref.allocate_async(kBlock, alignment, stream);
}
void deallocate(Ref ref, cudaStream_t stream, void* block) {
  ref.deallocate_async(block, kBlock, 256, stream);
}
void* allocate_sync(Ref ref) {
  return ref.allocate(kBlock, 256);
}
void deallocate_sync(Ref ref, void* block) {
  ref.deallocate(block, kBlock, 256);
}
#else
static_assert(cuda::mr::synchronous_resource_with<DeviceResource, device_accessible>);
static_assert(cuda::mr::resource_with<DeviceResource, device_accessible>);
using Ref = cuda::mr::resource_ref<device_accessible>;

void* allocate(Ref ref, cudaStream_t stream, std::size_t alignment = 256) {
  return ref.allocate(stream, kBlock, alignment);
}
void deallocate(Ref ref, cudaStream_t stream, void* block) {
  ref.deallocate(stream, block, kBlock, 256);
}
void* allocate_sync(Ref ref) {
  return ref.allocate_sync(kBlock, 256);
}
void deallocate_sync(Ref ref, void* block) {
  ref.deallocate_sync(block, kBlock, 256);
}
#endif
static_assert(!cuda::mr::resource_with<DeviceResource, host_accessible>);

using Resource = OnRuntime;

TEST_F(Resource, FreesBehindTheStreamThatItIsGiven) {
  DeviceResource resource{tally::Allocator()};
  cudaStream_t first = new_stream();
  cudaStream_t second = new_stream();
  void* const block = allocate(resource, first);
  touch(first, block);
  deallocate(resource, first, block);
  ASSERT_EQ(allocate(resource, first), block);

  order_after(second, first);
  touch(second, block);
  deallocate(resource, second, block);
  void* const next = allocate(resource, first);
  EXPECT_NE(next, block);
  touch(first, next);
  deallocate(resource, first, next);
  EXPECT_EQ(resource.allocator().figures().frees, 3);
}

TEST_F(Resource, ASynchronousBlockIsReadyForAnyStream) {
  DeviceResource resource{tally::Allocator()};
  ok(cudaSetDevice(0));
  void* const block = allocate(resource, nullptr);
  touch(nullptr, block);
  deallocate(resource, nullptr, block);
  ASSERT_EQ(allocate_sync(resource), block);
  cudaStream_t stream = new_stream();
  touch(stream, block);
  ok(cudaStreamSynchronize(stream));
  deallocate_sync(resource, block);

  stand_in::fail_call("cuStreamSynchronize", 1, CUDA_ERROR_UNKNOWN);
  EXPECT_THROW(allocate_sync(resource), tally::Failure);
  EXPECT_EQ(resource.allocator().figures().allocated, 0);
}

TEST_F(Resource, FollowsTheCurrentDeviceAlignsAndThrowsBadAlloc) {
  stand_in::reset({.devices = 2});
  DeviceResource resource{tally::Allocator()};
  ok(cudaSetDevice(1));
  void* const block = allocate(resource, nullptr, 4 * kMiB);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % (4 * kMiB), 0);
  EXPECT_EQ(resource.allocator().figures(tally::Location::cuda(1)).requested, kBlock);
  EXPECT_FALSE(stand_in::ever_had_context(0));
  EXPECT_THROW(static_cast<void>(resource.allocate_sync(2048 * kMiB)), std::bad_alloc);
  deallocate(resource, nullptr, block);

  EXPECT_TRUE(resource == DeviceResource(resource.allocator()));
  EXPECT_TRUE(resource != DeviceResource());
}

using Thrust = OnRuntime;

TEST_F(Thrust, TemporariesAreOrderedOnThePolicysStream) {
  tally::ThrustAllocator<int> allocator{tally::Allocator()};
  const auto use_temporary = [&](auto policy, cudaStream_t stream) {
    const auto [block, count] = thrust::get_temporary_buffer<double>(policy, kMiB);
    EXPECT_EQ(allocator.allocator().figures().requested, kBlock);
    touch(stream, block.get());
    thrust::return_temporary_buffer(policy, block, count);
    return block.get();
  };
  cudaStream_t first = new_stream();
  cudaStream_t second = new_stream();
  double* const on_default = use_temporary(thrust::cuda::par(allocator), nullptr);
  double* const on_first = use_temporary(thrust::cuda::par(allocator).on(first), first);
  double* const on_second =
      use_temporary(thrust::cuda::par_nosync(std::as_const(allocator)).on(second), second);
  EXPECT_NE(on_first, on_default);
  EXPECT_NE(on_second, on_default);
  EXPECT_NE(on_second, on_first);
  EXPECT_EQ(use_temporary(thrust::cuda::par_nosync(allocator).on(first), first), on_first);
  EXPECT_EQ(allocator.allocator().figures().allocated, 0);
}

#ifdef TALLY_HAVE_RMM
static_assert(CCCL_VERSION >= 3001000);
static_assert(std::is_constructible_v<rmm::device_async_resource_ref, DeviceResource&>);
static_assert(std::is_constructible_v<rmm::device_resource_ref, DeviceResource&>);
static_assert(!std::is_constructible_v<rmm::host_async_resource_ref, DeviceResource&>);

using Rmm = OnRuntime;

TEST_F(Rmm, ADeviceBufferAllocatesThroughTheCurrentResource) {
  const tally::Allocator allocator;
  rmm::mr::set_current_device_resource(DeviceResource(allocator));
  cudaStream_t stream = new_stream();
  {
    rmm::device_buffer buffer(kBlock, stream);
    EXPECT_EQ(allocator.figures().requested, kBlock);
    touch(stream, buffer.data());
  }
  EXPECT_EQ(allocator.figures().requested, 0);
  {
    rmm::device_buffer beside(kBlock, new_stream());
    touch(beside.stream().get(), beside.data());
    EXPECT_THROW(rmm::device_buffer(2048 * kMiB, stream), tally::BadAlloc);
  }
  EXPECT_EQ(allocator.figures().frees, 2);
  rmm::mr::reset_current_device_resource();
}

TEST_F(Rmm, ItsOwnResourceThrowsWhatSpillingWaitsFor) {
  tally::RmmResource resource{tally::Allocator("limit=64MiB")};
  cudaStream_t stream = new_stream();
  rmm::device_buffer spillable(40 * kMiB, stream, resource);
  touch(stream, spillable.data());
  EXPECT_THAT([&] { rmm::device_buffer(40 * kMiB, stream, resource); },
              testing::ThrowsMessage<rmm::out_of_memory>(testing::HasSubstr("40.00 MiB live")));
  spillable = rmm::device_buffer(0, stream, resource);
  EXPECT_NE(rmm::device_buffer(40 * kMiB, stream, resource).data(), nullptr);

  for (const std::size_t size : {std::size_t{1} << 50, SIZE_MAX}) {
    EXPECT_THROW(static_cast<void>(resource.allocate_sync(size)), rmm::out_of_memory);
    EXPECT_THROW(static_cast<void>(resource.allocate(stream, size)), rmm::out_of_memory);
  }
  EXPECT_THROW(static_cast<void>(resource.allocate_sync(kBlock, 3)), rmm::bad_alloc);
  deallocate_sync(resource, allocate_sync(resource));
  EXPECT_EQ(resource.allocator().figures().allocated, 0);
  EXPECT_TRUE(resource != tally::RmmResource());
}
#endif

}  // namespace
}  // namespace runtime_test
