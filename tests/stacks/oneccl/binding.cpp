// oneCCL's C++ interface as C functions for ctypes. It needs no header of torch, so one build serves every version.
// Each function returns null, or the text of the exception that it met. Operations start, and give their event.
#include <algorithm>
#include <memory>
#include <oneapi/ccl.hpp>
#include <string>
#include <vector>

namespace {

struct Communicator {
    ccl::shared_ptr_class<ccl::kvs> store;
    std::unique_ptr<ccl::communicator> ranks;
};

using Error = const char*;
using Event = ccl::event*;
using Address = ccl::kvs::address_type;

template <class Body>
Error attempt(Body body) {
    static thread_local std::string message;
    try {
        body();
        return nullptr;
    } catch (const std::exception& error) {
        message = error.what();
        return message.c_str();
    }
}

template <class Operation>
Error start(Event* event, Operation operation) {
    return attempt([&] { *event = new ccl::event(operation()); });
}

}  // namespace

extern "C" {

size_t address_size() { return Address().size(); }

// Rank 0 opens the key-value store through which the ranks meet, and writes `address`. The others read it.
Error open_store(Communicator** made, size_t rank, char* address) {
    return attempt([&] {
        ccl::init();
        auto communicator = std::make_unique<Communicator>();
        Address where;
        if (rank == 0) {
            communicator->store = ccl::create_main_kvs();
            where = communicator->store->get_address();
            std::copy(where.begin(), where.end(), address);
        } else {
            std::copy_n(address, where.size(), where.begin());
            communicator->store = ccl::create_kvs(where);
        }
        *made = communicator.release();
    });
}

Error connect_ranks(Communicator* on, size_t rank, size_t size) {
    return attempt([&] { on->ranks = std::make_unique<ccl::communicator>(ccl::create_communicator(size, rank, on->store)); });
}

Error wait_for(Event event) {
    return attempt([&] { std::unique_ptr<ccl::event>(event)->wait(); });
}

Error start_all_reduce(Event* event, Communicator* on, void* data, size_t count, ccl::datatype type, ccl::reduction how) {
    return start(event, [&] { return ccl::allreduce(data, data, count, type, how, *on->ranks); });
}

Error start_broadcast(Event* event, Communicator* on, void* data, size_t count, ccl::datatype type, size_t root) {
    return start(event, [&] { return ccl::broadcast(data, count, type, root, *on->ranks); });
}

Error start_all_gather(Event* event, Communicator* on, void* whole, void* part, size_t count, ccl::datatype type) {
    return start(event, [&] { return ccl::allgather(part, whole, count, type, *on->ranks); });
}

Error start_reduce_scatter(Event* event, Communicator* on, void* whole, void* part, size_t count, ccl::datatype type,
                           ccl::reduction how) {
    return start(event, [&] { return ccl::reduce_scatter(whole, part, count, type, how, *on->ranks); });
}

Error start_all_to_all(Event* event, Communicator* on, void* sent, size_t* sent_counts, void* received,
                       size_t* received_counts, ccl::datatype type) {
    auto listed = [&](size_t* counts) { return std::vector<size_t>(counts, counts + on->ranks->size()); };
    return start(event, [&] {
        return ccl::alltoallv(sent, listed(sent_counts), received, listed(received_counts), type, *on->ranks);
    });
}

Error start_send(Event* event, Communicator* on, void* data, size_t count, ccl::datatype type, size_t peer) {
    return start(event, [&] { return ccl::send(data, count, type, peer, *on->ranks); });
}

Error start_receive(Event* event, Communicator* on, void* data, size_t count, ccl::datatype type, size_t peer) {
    return start(event, [&] { return ccl::recv(data, count, type, peer, *on->ranks); });
}

Error start_barrier(Event* event, Communicator* on) {
    return start(event, [&] { return ccl::barrier(*on->ranks); });
}

}  // extern "C"
