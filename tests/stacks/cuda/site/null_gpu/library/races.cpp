// Finds two uses of the same device memory, one of them a write, on streams that no event or host wait orders.
#include <algorithm>

#include "null_gpu.h"

namespace {
struct Use {
    cudaStream_t stream;
    long time;
    bool writes;
    std::string what;
};

// For each stretch of memory, from its key to the next: the last write, and each stream's last read since.
struct History : std::map<const char*, std::vector<Use>> {
    History() { try_emplace(nullptr); }
    iterator split_at(const char* address) { return try_emplace(address, std::prev(upper_bound(address))->second).first; }
};

std::string describe(const Use& use) {
    int number = use.stream->number;
    return use.what + (number ? " on stream " + std::to_string(number) : " on the default stream");
}

cudaError_t check(const Use& use, const Access& access) {
    auto& history = shared<History>();
    auto first = history.split_at(access.start), end = history.split_at(access.start + access.size);
    for (auto stretch = first; stretch != end; ++stretch) {
        auto& uses = stretch->second;
        for (auto& earlier : uses)
            if ((use.writes || earlier.writes) && use.stream->clock[earlier.stream] < earlier.time)
                return fail(cudaErrorIllegalState, "race: " + describe(use) + (use.writes ? " overwrites what " : " reads what ") +
                                                       describe(earlier) + (earlier.writes ? " wrote" : " read") +
                                                       ", and no event orders the two");
        std::erase_if(uses, [&](auto& earlier) { return earlier.stream == use.stream && !earlier.writes; });
        uses.push_back(use);
    }
    if (use.writes) {
        first->second = {use};
        history.erase(std::next(first), end);
    }
    return cudaSuccess;
}
}  // namespace

cudaError_t check_races(cudaStream_t stream, const std::string& what, const std::vector<Access>& accesses) {
    for (auto& access : accesses)
        if (access.size && allocation_at(access.start).type == cudaMemoryTypeDevice)
            RETURN_IF_FAILED(check({stream, stream->clock[stream], access.writes, what}, access));
    return cudaSuccess;
}
