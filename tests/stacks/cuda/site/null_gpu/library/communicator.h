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

    // `call` describes the call, and must be the same at both ends. Sends and receives have an order of their own.
    void send(int peer, const std::string& call, std::string_view data);
    std::optional<std::string> receive(int peer, const std::string& call);
    std::vector<std::string> all_gather(const std::string& call, const std::string& data);
};

inline const std::string POINT_TO_POINT = "send";
