// Streams and events. Work is done as it is enqueued, and vector clocks keep the order that a GPU would guarantee.
#include <algorithm>
#include <utility>

#include "null_gpu.h"

thread_local bool inside_operator;

namespace {
struct Streams {
    std::map<int, CUstream_st> defaults;  // by device
    int created = 0;
    Clock enqueued, seen_by_host;
};
thread_local bool has_enqueued;

cudaError_t declare(cudaStream_t stream, const std::string& what, const std::vector<Access>& accesses) {
    if (cudaGraph_t graph = stream->capture) graph->accesses.insert(graph->accesses.end(), accesses.begin(), accesses.end());
    else merge(stream->clock, shared<Streams>().seen_by_host);
    return check_races(stream, what, accesses);
}

// A stream and an event are waited for alike.
template <class Source> cudaError_t wait_for(Source* source, const char* what) {
    LOCKED;
    if (source->capture) return invalidate(source->capture, cudaErrorStreamCaptureUnsupported, what + std::string(" in a capture"));
    RETURN_IF_FAILED(refuse_in_capture(what));
    host_has_seen(source->clock);
    return cudaSuccess;
}
}  // namespace

cudaStream_t resolve(cudaStream_t stream) {
    LOCKED;
    return stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread ? stream : &shared<Streams>().defaults[current_device()];
}

void merge(Clock& into, const Clock& other) {
    for (auto [stream, done] : other) into[stream] = std::max(into[stream], done);
}

void host_has_seen(const Clock& clock) { merge(shared<Streams>().seen_by_host, clock); }

cudaError_t enqueue(cudaStream_t stream, const std::string& what, const std::vector<Access>& accesses, Work work) {
    {
        LOCKED;
        stream = resolve(stream);
        has_enqueued = true;
        stream->clock[stream] = ++shared<Streams>().enqueued[stream];
        RETURN_IF_FAILED(declare(stream, what, accesses));
        if (cudaGraph_t graph = stream->capture) {
            if (graph->is_invalid) return fail(cudaErrorStreamCaptureInvalidated, "the capture has failed");
            graph->nodes++;
            graph->last_work[stream] = stream->clock[stream];
            if (work) graph->work.push_back(work);
            return cudaSuccess;
        }
        count(what);
        trace("work", stream, what);
    }
    if (work) work();  // It may wait for another rank, or for Python's lock.
    return cudaSuccess;
}

extern "C" {
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
    LOCKED;
    *stream = new CUstream_st{++shared<Streams>().created};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
// Long, so that whatever repeats work until it has a good timing stops soon.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return *milliseconds = 50, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    LOCKED;
    *event = {resolve(stream)->clock, resolve(stream)->capture};
    trace("record", resolve(stream), address(event));
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    LOCKED;
    if (flags != cudaEventRecordExternal) return cudaEventRecord(event, stream);
    cudaGraph_t graph = resolve(stream)->capture;
    if (!graph) return fail(cudaErrorIllegalState, "an external event is recorded outside a capture");
    graph->marks.emplace_back(event, graph->accesses.size(), graph->work.size());
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    LOCKED;
    if (flags != cudaEventWaitExternal) RETURN_IF_FAILED(join_capture(resolve(stream), event));
    merge(resolve(stream)->clock, event->clock);
    trace("wait", resolve(stream), address(event));
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return wait_for(resolve(stream), "a query of a stream"); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
    // NCCL's watchdog polls every collective. What it learns orders nothing, and would hide races now and then.
    return has_enqueued ? wait_for(event, "a query of an event") : refuse_in_capture("a query of an event");
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    note_wait("for a stream");
    trace("host", resolve(stream));
    return wait_for(resolve(stream), "a wait for a stream");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    note_wait("for an event");
    trace("host", event);
    return wait_for(event, "a wait for an event");
}

cudaError_t cudaDeviceSynchronize() {
    note_wait("for the device");
    trace("host", nullptr);
    LOCKED;
    RETURN_IF_FAILED(refuse_in_capture("a wait for the device"));
    host_has_seen(shared<Streams>().enqueued);
    return cudaSuccess;
}

bool null_gpu_set_inside_operator(bool inside) { return std::exchange(inside_operator, inside); }

// The memory that the stream's latest kernel has used. Returns the race that this makes, if any.
const char* null_gpu_declare(cudaStream_t stream, const char* what, const Access* accesses, size_t number) {
    LOCKED;
    if (!declare(resolve(stream), what, {accesses, accesses + number})) return nullptr;
    cudaGetLastError();
    return last_failure();
}
}
