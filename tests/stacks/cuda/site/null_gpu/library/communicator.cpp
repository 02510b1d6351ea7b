// Making communicators, and carrying their messages between processes.
#include "communicator.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>

using std::string, std::to_string;

namespace {
string next_path(const string& comm, std::map<string, long>& messages, int from, int to, const string& call) {
    LOCKED;
    string route = (call.starts_with(POINT_TO_POINT) ? "-p" : "-c") + to_string(from) + "-" + to_string(to);
    return std::filesystem::temp_directory_path() / (comm + route + "-" + to_string(messages[route]++));
}
}  // namespace

void ncclComm::send(int peer, const string& call, std::string_view data) {
    if (is_alone()) return void(echoes[{peer, call}] = data);
    string path = next_path(name, sent, rank, peer, call);
    std::ofstream(path + ".part") << call << '\n' << data;
    rename((path + ".part").c_str(), path.c_str());
}

std::optional<string> ncclComm::receive(int peer, const string& call) {
    if (is_alone()) return echoes.contains({peer, call}) ? std::optional(echoes[{peer, call}]) : std::nullopt;
    string path = next_path(name, received, peer, rank, call), peers_call;
    for (int pause = 50; access(path.c_str(), F_OK); pause = std::min(2 * pause, 4000)) {
        if (error) return {};
        usleep(pause);
    }
    std::ifstream file(path);
    unlink(path.c_str());
    getline(file, peers_call);
    if (peers_call == call) return (std::ostringstream() << file.rdbuf()).str();
    fail(cudaErrorInvalidValue, "rank " + to_string(rank) + " expects " + call + ", but rank " + to_string(peer) + " calls " + peers_call);
    error = ncclInvalidUsage;
    return {};
}

std::vector<string> ncclComm::all_gather(const string& call, const string& data) {
    std::vector<string> gathered;
    for (int peer = 0; peer < size; peer++) send(peer, call, data);
    for (int peer = 0; peer < size; peer++) gathered.push_back(receive(peer, call).value_or(""));
    return gathered;
}

extern "C" {
ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return last_failure(); }
const char* ncclGetLastError(ncclComm_t) { return last_failure(); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) { return *error = comm->error, ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return comm->error = ncclRemoteError, ncclSuccess; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::random_device random;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "null-nccl-%08x%08x", random(), random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
    *comm = new ncclComm{id.internal, rank, size};
    const char* host = getenv("NCCL_HOSTID");
    string gpu = to_string(device_id(current_device())) + " of " + (host ? host : "this host");
    if (is_alone() || std::ranges::count((*comm)->all_gather("init", gpu), gpu) == 1) return ncclSuccess;
    fail(cudaErrorInvalidDevice, "Duplicate GPU detected: several ranks are on GPU " + gpu);
    return ncclInvalidUsage;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
    auto colors = parent->all_gather("split", to_string(color)), keys = parent->all_gather("split", to_string(key));
    string name = parent->name + "." + to_string(parent->splits++) + "." + to_string(color);
    *comm = nullptr;
    if (color == NCCL_SPLIT_NOCOLOR || parent->error) return parent->error;
    *comm = new ncclComm{name, 0, 0};
    for (int peer = 0; peer < parent->size; peer++) {
        if (stoi(colors[peer]) != color) continue;
        (*comm)->size++;
        (*comm)->rank += std::pair(stoi(keys[peer]), peer) < std::pair(key, parent->rank);
    }
    return ncclSuccess;
}
}
