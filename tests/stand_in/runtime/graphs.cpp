// Stream capture and graphs. The two APIs number their modes and statuses alike.
#include "tests/stand_in/runtime/call.h"

using namespace stand_in::runtime;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  if (mode == nullptr) return report(cudaErrorInvalidValue);
  auto exchanged = static_cast<CUstreamCaptureMode>(*mode);
  const cudaError_t error =
      with_context([&] { return cuThreadExchangeStreamCaptureMode(&exchanged); });
  *mode = static_cast<cudaStreamCaptureMode>(exchanged);
  return error;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return with_context(
      [&] { return cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return with_context([&] { return cuStreamEndCapture(stream, graph); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  if (status == nullptr) return report(cudaErrorInvalidValue);
  CUstreamCaptureStatus found = CU_STREAM_CAPTURE_STATUS_NONE;
  const cudaError_t error = with_context([&] { return cuStreamIsCapturing(stream, &found); });
  *status = static_cast<cudaStreamCaptureStatus>(found);
  return error;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, size_t* num) {
  if (captureStatus_out == nullptr) return report(cudaErrorInvalidValue);
  CUstreamCaptureStatus found = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t found_id = 0;
  const cudaError_t error = with_context([&] {
    return cuStreamGetCaptureInfo(stream, &found, &found_id, graph, dependencies, nullptr, num);
  });
  *captureStatus_out = static_cast<cudaStreamCaptureStatus>(found);
  if (id != nullptr) *id = found_id;
  return error;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* num) {
  return with_context([&] { return cuGraphGetNodes(graph, nodes, num); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph,
                                          unsigned long long flags) {
  return with_context([&] { return cuGraphInstantiateWithFlags(exec, graph, flags); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* exec, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(exec, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t stream) {
  return with_context([&] { return cuGraphLaunch(exec, stream); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) {
  return with_context([&] { return cuGraphExecDestroy(exec); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return with_context([&] { return cuGraphDestroy(graph); });
}
