// NCCL's collectives, each as the parts that a rank sends to its peers and receives from them.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "communicator.h"

namespace {
using Combine = void (*)(char* total, const char* part, size_t bytes, ncclRedOp_t, int last_of);

// `last_of` is the number of ranks if this is the last rank's part, and otherwise 1.
template <class Stored, class Wide = Stored>
void combine(char* total, const char* part, size_t bytes, ncclRedOp_t op, int last_of) {
    for (size_t i = 0; i < bytes / sizeof(Stored); i++) {
        Wide a = ((Stored*)total)[i], b = ((const Stored*)part)[i];
        if (op == ncclProd) a *= b;
        else if (op == ncclMax) a = std::max(a, b);
        else if (op == ncclMin) a = std::min(a, b);
        else a += b;
        ((Stored*)total)[i] = op == ncclAvg ? Wide(a / last_of) : a;
    }
}

struct Format {
    const char* name;
    size_t bytes;
    Combine combine;
};
const Format FORMATS[] = {  // by ncclDataType_t
    {"int8", 1, combine<int8_t>},        {"uint8", 1, combine<uint8_t>},
    {"int32", 4, combine<int32_t>},      {"uint32", 4, combine<uint32_t>},
    {"int64", 8, combine<int64_t>},      {"uint64", 8, combine<uint64_t>},
    {"fp16", 2, combine<__half, float>}, {"fp32", 4, combine<float>},
    {"fp64", 8, combine<double>},        {"bf16", 2, combine<__nv_bfloat16, float>},
    {"e4m3", 1, nullptr},                {"e5m2", 1, nullptr},
};

// The peers that a rank sends to or receives from, and where in its buffer each one's part lies.
struct Side {
    const void* buffer;
    int peer;
    bool has_part_for_each = false;
};
constexpr int ALL = -1, NONE = -2;

struct Call {
    std::string name;
    Side out, in;
    size_t count;
    ncclDataType_t type;
    ncclComm_t comm;
    cudaStream_t stream;
    std::optional<ncclRedOp_t> op = {};

    size_t bytes() const { return count * FORMATS[type].bytes; }
    std::string description() const { return name + " of " + std::to_string(count) + " " + FORMATS[type].name; }
    char* part(Side side, int peer) const { return (char*)side.buffer + (side.has_part_for_each ? peer * bytes() : 0); }

    Access access(Side side, bool writes) const {
        return {(char*)side.buffer, side.peer == NONE ? 0 : bytes() * (side.has_part_for_each ? comm->size : 1), writes};
    }

    // What passes over this rank's link in one direction, with the algorithms that send least.
    size_t link_bytes(Side side) const {
        if (side.peer == NONE || (name == POINT_TO_POINT && side.peer == comm->rank)) return 0;
        if (name == "all_reduce") return 2 * bytes() * (comm->size - 1) / comm->size;
        return out.has_part_for_each || in.has_part_for_each ? bytes() * (comm->size - 1) : bytes();
    }

    void send() const {
        size_t carried = allocation_at(out.buffer).holds_numbers ? bytes() : 0;
        for (int peer = 0; peer < comm->size; peer++)
            if (out.peer == ALL || out.peer == peer) comm->send(peer, description(), {part(out, peer), carried});
    }

    void receive() const {
        for (int peer = 0; peer < comm->size; peer++) {
            if (in.peer != ALL && in.peer != peer) continue;
            auto data = comm->receive(peer, description());
            if (!data || !allocation_at(in.buffer).holds_numbers) continue;
            data->resize(bytes());  // Memory without numbers reads as zeros.
            int last_of = peer == comm->size - 1 ? comm->size : 1;
            if (op && peer) FORMATS[type].combine(part(in, peer), data->data(), bytes(), *op, last_of);
            else memcpy(part(in, peer), data->data(), bytes());
        }
    }
};

thread_local int group_depth;
thread_local std::vector<Call> group;

void trace_group(const std::vector<Call>& calls) {
    size_t sent = 0, received = 0;
    for (auto& call : calls) sent += call.link_bytes(call.out), received += call.link_bytes(call.in);
    auto& first = calls.front();
    trace("collective", resolve(first.stream), first.name + " " + address(first.comm) + " " + std::to_string(std::max(sent, received)));
}

ncclResult_t submit(Call call) {
    if (call.op && !FORMATS[call.type].combine) return fail(cudaErrorNotSupported, "no " + call.description()), ncclInvalidArgument;
    ncclGroupStart();
    group.push_back(call);
    return ncclGroupEnd();
}
}  // namespace

extern "C" {
ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

// The calls of a group make progress together, so every send comes before the first receive.
ncclResult_t ncclGroupEnd() {
    if (--group_depth) return ncclSuccess;
    auto calls = std::exchange(group, {});
    if (!calls.empty()) trace_group(calls);
    for (auto& call : calls)
        if (enqueue(call.stream, "collective " + call.name, {call.access(call.out, false)}, [=] { call.send(); }))
            return ncclUnhandledCudaError;
    for (auto& call : calls) {
        if (enqueue(call.stream, "result of " + call.name, {call.access(call.in, true)}, [=] { call.receive(); }))
            return ncclUnhandledCudaError;
        if (call.comm->error) return call.comm->error;
    }
    return ncclSuccess;
}

#define BUFFERS const void *from, void *to, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream

ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, WHERE) {
    return submit({"all_reduce", {from, ALL}, {to, ALL}, count, type, comm, stream, op});
}
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, WHERE) {
    return submit({"reduce", {from, root}, {to, comm->rank == root ? ALL : NONE}, count, type, comm, stream, op});
}
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, WHERE) {
    return submit({"reduce_scatter", {from, ALL, true}, {to, ALL}, count, type, comm, stream, op});
}
ncclResult_t ncclAllGather(BUFFERS, WHERE) {
    return submit({"all_gather", {from, ALL}, {to, ALL, true}, count, type, comm, stream});
}
ncclResult_t ncclAlltoAll(BUFFERS, WHERE) {
    return submit({"all_to_all", {from, ALL, true}, {to, ALL, true}, count, type, comm, stream});
}
ncclResult_t ncclGather(BUFFERS, int root, WHERE) {
    return submit({"gather", {from, root}, {to, comm->rank == root ? ALL : NONE, true}, count, type, comm, stream});
}
ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE) {
    return submit({"broadcast", {from, comm->rank == root ? ALL : NONE}, {to, root}, count, type, comm, stream});
}
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, WHERE) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, WHERE) {
    return submit({POINT_TO_POINT, {from, peer}, {nullptr, NONE}, count, type, comm, stream});
}
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, WHERE) {
    return submit({POINT_TO_POINT, {nullptr, NONE}, {to, peer}, count, type, comm, stream});
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void*, ncclDataType_t, ncclScalarResidence_t, ncclComm_t) {
    if (is_alone()) return *op = ncclSum, ncclSuccess;  // Its sums are made up anyway.
    return fail(cudaErrorNotSupported, "PREMUL_SUM is not modelled"), ncclInvalidArgument;
}
}
