// A record of what the host asks of each stream, in order, from which a benchmark can work out a timeline.
#include <utility>

#include "null_gpu.h"

namespace {
struct Trace {
    bool is_on = false;
    std::string lines;
};
}  // namespace

std::string address(const void* pointer) { return std::to_string(uintptr_t(pointer)); }

void trace(const char* kind, const void* subject, const std::string& details) {
    LOCKED;
    if (auto& trace = shared<Trace>(); trace.is_on) trace.lines += kind + (" " + address(subject)) + " " + details + "\n";
}

extern "C" {
void null_gpu_start_trace() {
    LOCKED;
    shared<Trace>() = {true};
}

void null_gpu_trace(const char* kind, cudaStream_t stream, const char* details) { trace(kind, resolve(stream), details); }

// The lines stay valid until the next start.
const char* null_gpu_stop_trace() {
    LOCKED;
    shared<Trace>().is_on = false;
    return shared<Trace>().lines.c_str();
}
}
