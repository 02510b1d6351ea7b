// An NCCL communicator, whose messages are files in the temporary folder. A send never blocks, and a receive does.
#pragma once

#include <nccl.h>

#include <atomic>
#include <optional>

#include "null_gpu.h"

struct ncclComm {
    std::string name;  // the same on every rank
    int rank, size;
    int splits = 0;
    std::atomic<ncclResult_t> error = ncclSuccess;
    std::map<std::string, long> sent, received;  // how many messages so far, on each route
    std::map<std::pair<int, std::string>, std::string> echoes;  // with NULL_GPU_ALONE: the last sent, by peer and call

    // `call` describes the call, and must be the same at both ends. Sends and receives have an order of their own.
    void send(int peer, const std::string& call, std::string_view data);
    std::optional<std::string> receive(int peer, const std::string& call);
    std::vector<std::string> all_gather(const std::string& call, const std::string& data);
};

// One rank stands for a whole job, in which each peer sends back what it was sent.
inline bool is_alone() { return getenv("NULL_GPU_ALONE"); }

inline const std::string POINT_TO_POINT = "send";
