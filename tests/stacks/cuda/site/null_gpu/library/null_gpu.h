// What the parts of the null GPU share. The library is preloaded in place of CUDA, cuBLAS, cuDNN and NCCL.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

// Torch calls CUDA while it loads and unloads, so state is made on first use and never destroyed.
template <class State> State& shared() {
    static auto* state = new State;
    return *state;
}
#define LOCKED std::lock_guard guard(shared<std::recursive_mutex>())
#define RETURN_IF_FAILED(call) \
    if (cudaError_t error = (call)) return error

// report.cpp
void count(const std::string& what);
cudaError_t fail(cudaError_t error, const std::string& why);
const char* last_failure();
void note_wait(const char* what);

// devices.cpp
int current_device();
int device_id(int device);  // the same for every process, whichever devices each one sees
int attribute(cudaDeviceAttr which);
size_t total_memory();

// memory.cpp
struct Allocation {
    size_t size = 0;
    cudaMemoryType type = cudaMemoryTypeUnregistered;
    int device = -1;
    bool holds_numbers = true;
    bool belongs_to_graph = false;
};
Allocation allocation_at(const void* address);
bool computes_everything();

// streams.cpp
using Clock = std::map<cudaStream_t, long>;  // for each stream, how much of its work is known to be done
using Work = std::function<void()>;
struct Access {
    const char* start;
    size_t size;
    bool writes;
};
struct CUstream_st {
    int number = 0;
    Clock clock;
    cudaGraph_t capture = nullptr;
};
struct CUevent_st {
    Clock clock;
    cudaGraph_t capture = nullptr;
};
cudaStream_t resolve(cudaStream_t stream);
void merge(Clock& into, const Clock& other);
void host_has_seen(const Clock& clock);
// Counts `what`, checks its accesses for races, and does its work at once or records it in the stream's graph.
cudaError_t enqueue(cudaStream_t stream, const std::string& what, const std::vector<Access>& = {}, Work = {});
// Whether this thread is inside an operator whose results Python computes, and whose accesses Python declares.
extern thread_local bool inside_operator;

// trace.cpp
std::string address(const void* pointer);
void trace(const char* kind, const void* subject, const std::string& details = "");

// races.cpp
cudaError_t check_races(cudaStream_t stream, const std::string& what, const std::vector<Access>& accesses);

// graphs.cpp
struct CUgraph_st {
    unsigned long long id;
    cudaStream_t origin;
    cudaStreamCaptureMode mode;
    int thread;
    bool is_invalid = false;
    Clock last_work;  // of each stream that has joined the capture
    size_t nodes = 0;
    std::vector<Access> accesses;
    std::vector<Work> work;
    // Its external events, each with the numbers of accesses and of pieces of work before it.
    std::vector<std::tuple<cudaEvent_t, size_t, size_t>> marks;
};
bool is_any_stream_capturing();
cudaError_t invalidate(cudaGraph_t graph, cudaError_t error, const std::string& why);
cudaError_t refuse_in_capture(const std::string& call);
cudaError_t join_capture(cudaStream_t stream, cudaEvent_t event);
