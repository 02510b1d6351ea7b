// Counts, errors and host waits, and the functions through which Python reads them.
#include <cstdio>
#include <utility>

#include "null_gpu.h"

namespace {
struct Counts : std::map<std::string, long> {};
thread_local cudaError_t last_error;
thread_local char failure[512];
void (*wait_listener)(const char*);
}  // namespace

void count(const std::string& what) {
    LOCKED;
    shared<Counts>()[what]++;
}

cudaError_t fail(cudaError_t error, const std::string& why) {
    snprintf(failure, sizeof failure, "%s", why.c_str());
    if (error != cudaErrorMemoryAllocation) {  // Torch's allocator frees its cache and tries again.
        count("fault " + why);
        fprintf(stderr, "null GPU: %s\n", failure);  // The caller may swallow the error.
    }
    return last_error = error;
}

const char* last_failure() { return failure; }

void note_wait(const char* what) {
    count(std::string("wait ") + what);
    if (auto listener = wait_listener) listener(what);
}

extern "C" {
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t) { return failure; }
const char* cudaGetErrorName(cudaError_t) { return "nullGpuError"; }

void null_gpu_count(const char* what) { count(what); }
void null_gpu_listen_for_waits(void (*listener)(const char*)) { wait_listener = listener; }

void null_gpu_read_counts(void (*reader)(const char*, long)) {
    auto copy = [] {
        LOCKED;
        return shared<Counts>();
    }();
    for (auto& [what, number] : copy) reader(what.c_str(), number);
}
}
