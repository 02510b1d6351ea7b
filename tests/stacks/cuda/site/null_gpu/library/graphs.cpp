// Stream capture, with the rules that CUDA documents for it. A replay repeats the work on the same addresses.
#include <unistd.h>

#include <set>
#include <utility>

#include "null_gpu.h"

namespace {
struct Captures : std::set<cudaGraph_t> {};
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
}  // namespace

bool is_any_stream_capturing() { return !shared<Captures>().empty(); }

cudaError_t invalidate(cudaGraph_t graph, cudaError_t error, const std::string& why) {
    graph->is_invalid = true;
    return fail(error, why);
}

// For the calls that cudaThreadExchangeStreamCaptureMode's documentation calls potentially unsafe.
cudaError_t refuse_in_capture(const std::string& call) {
    LOCKED;
    if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    for (cudaGraph_t graph : shared<Captures>()) {
        bool binds_own_thread = graph->thread == gettid() && graph->mode != cudaStreamCaptureModeRelaxed;
        bool binds_all = graph->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
        if (binds_own_thread || binds_all) return invalidate(graph, cudaErrorStreamCaptureUnsupported, call + " during a capture");
    }
    return cudaSuccess;
}

cudaError_t join_capture(cudaStream_t stream, cudaEvent_t event) {
    cudaGraph_t graph = shared<Captures>().contains(event->capture) ? event->capture : nullptr;
    if (graph == stream->capture) return cudaSuccess;
    if (stream->capture) return invalidate(stream->capture, cudaErrorStreamCaptureIsolation, "a capture waits for work outside it");
    if (!stream->number) return invalidate(graph, cudaErrorStreamCaptureImplicit, "the default stream waits for a capture");
    stream->capture = graph;
    graph->last_work.try_emplace(stream);
    return cudaSuccess;
}

extern "C" {
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return std::swap(*mode, thread_mode), cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    LOCKED;
    static unsigned long long captures;
    stream = resolve(stream);
    if (!stream->number || stream->capture) return fail(cudaErrorStreamCaptureUnsupported, "this stream cannot begin a capture");
    enqueue(stream, "capture");  // so that the stream knows what the host has waited for
    stream->capture = new CUgraph_st{++captures, stream, mode, gettid()};
    stream->capture->last_work.try_emplace(stream);
    shared<Captures>().insert(stream->capture);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
    LOCKED;
    cudaGraph_t graph = resolve(stream)->capture;
    *result = nullptr;
    if (!graph || graph->origin != stream) return fail(cudaErrorStreamCaptureUnmatched, "no capture began on this stream");
    bool is_joined = true;
    for (auto [member, time] : graph->last_work) {
        is_joined &= stream->clock[member] >= time;
        member->capture = nullptr;
    }
    shared<Captures>().erase(graph);
    host_has_seen(graph->last_work);  // None of it has run, so nothing can race with it.
    if (graph->is_invalid) return fail(cudaErrorStreamCaptureInvalidated, "the capture has failed");
    if (!is_joined) return fail(cudaErrorStreamCaptureUnjoined, "a stream has not rejoined the capture");
    *result = graph;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* found, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* edges) {
    cudaGraph_t graph = resolve(stream)->capture;
    *status = cudaStreamCaptureStatusNone;
    if (!graph) return cudaSuccess;
    *status = graph->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = graph->id;
    if (found) *found = graph;
    if (edges) *edges = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* number) { return *number = graph->nodes, cudaSuccess; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
    return *executable = cudaGraphExec_t(graph), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    auto graph = cudaGraph_t(executable);
    size_t accessed = 0, done = 0;
    auto run_up_to = [&](const char* what, size_t accesses, size_t work) {
        auto first = graph->accesses.begin();
        return enqueue(stream, what, {first + std::exchange(accessed, accesses), first + accesses}, [&] {
            while (done < work) graph->work[done++]();
        });
    };
    for (auto [event, accesses, work] : graph->marks) {
        RETURN_IF_FAILED(run_up_to("a graph up to an event", accesses, work));
        cudaEventRecord(event, stream);
    }
    return run_up_to("launch graph", graph->accesses.size(), graph->work.size());
}

void null_gpu_record(cudaStream_t stream, void (*work)()) {
    LOCKED;
    stream->capture->work.push_back(work);
}
}
