// What PyTorch links against but the stand-in does not model.
#include "tests/stand_in/runtime/call.h"

using namespace stand_in::runtime;

cudaError_t cudaMallocAsync(void**, size_t, cudaStream_t) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaFreeAsync(void*, cudaStream_t) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t*, int) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, size_t) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaGetSymbolAddress(void**, const void*) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaMemcpyToSymbol(const void*, const void*, size_t, size_t, cudaMemcpyKind) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaGraphDebugDotPrint(cudaGraph_t, const char*, unsigned int) {
  return report(cudaErrorNotSupported);
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t, cudaGraphNode_t*, cudaGraphEdgeData*,
                                         size_t*) {
  return report(cudaErrorNotSupported);
}

// The header for these two comes in a package of its own.
extern "C" [[gnu::visibility("default")]] cudaError_t cudaProfilerStart() {
  return report(cudaErrorNotSupported);
}

extern "C" [[gnu::visibility("default")]] cudaError_t cudaProfilerStop() {
  return report(cudaErrorNotSupported);
}
