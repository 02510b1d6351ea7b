// Device memory is host memory that takes no pages until it is written.
#include <cuda.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "null_gpu.h"

namespace {
// Torch's allocator keeps tensors of up to 1 MiB in segments of this size, and larger ones in larger segments.
constexpr size_t SMALL_SEGMENT = 2 << 20;

struct Allocations : std::map<const char*, Allocation> {};

size_t used_memory() {
    LOCKED;
    size_t used = 0;
    for (auto& [start, each] : shared<Allocations>())
        if (each.type == cudaMemoryTypeDevice && each.device == current_device()) used += each.size;
    return used;
}

cudaError_t remember(void* start, size_t size, cudaMemoryType type) {
    LOCKED;
    bool holds_numbers = computes_everything() || size <= SMALL_SEGMENT;
    shared<Allocations>()[(char*)start] = {size, type, current_device(), holds_numbers, is_any_stream_capturing()};
    return cudaSuccess;
}

cudaError_t allocate(void** start, size_t size, cudaMemoryType type) {
    RETURN_IF_FAILED(refuse_in_capture("an allocation"));
    bool fits = type != cudaMemoryTypeDevice || used_memory() + size <= total_memory();
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *start = fits ? mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, flags, -1, 0) : MAP_FAILED;
    if (*start == MAP_FAILED) return *start = nullptr, fail(cudaErrorMemoryAllocation, "out of memory");
    return remember(*start, size, type);
}

cudaError_t release(void* start) {
    if (!start) return cudaSuccess;
    RETURN_IF_FAILED(cudaDeviceSynchronize());
    size_t size = allocation_at(start).size;
    cudaHostUnregister(start);
    munmap(start, size + 1);
    return cudaSuccess;
}

// Inside an operator, Python writes the device's memory, and needs the inputs as they were.
cudaError_t write(cudaStream_t stream, const char* what, char* to, const char* from, size_t size, Work work) {
    Allocation target = allocation_at(to);
    if (!target.holds_numbers || (from && !allocation_at(from).holds_numbers && size > SMALL_SEGMENT)) work = {};
    if (inside_operator) return enqueue(stream, what, {}, target.type == cudaMemoryTypeDevice ? Work{} : work);
    return enqueue(stream, what, {{from, from ? size : 0, false}, {to, size, true}}, work);
}
}  // namespace

bool computes_everything() { return !getenv("NULL_GPU_NO_NUMBERS"); }

Allocation allocation_at(const void* address) {
    LOCKED;
    auto next = shared<Allocations>().upper_bound((const char*)address);
    if (next == shared<Allocations>().begin()) return {};
    auto& [start, found] = *--next;
    return address < start + found.size ? found : Allocation{};
}

extern "C" {
cudaError_t cudaMalloc(void** start, size_t size) { return allocate(start, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) { return allocate(start, size, cudaMemoryTypeHost); }
cudaError_t cudaFree(void* start) { return release(start); }
cudaError_t cudaFreeHost(void* start) { return release(start); }
cudaError_t cudaHostRegister(void* start, size_t size, unsigned) { return remember(start, size, cudaMemoryTypeHost); }

cudaError_t cudaHostUnregister(void* start) {
    LOCKED;
    shared<Allocations>().erase((char*)start);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *total = total_memory();
    *free = *total - used_memory();
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
    Allocation allocation = allocation_at(address);
    *found = {allocation.type, allocation.device, (void*)address, (void*)address};
    return cudaSuccess;
}

// Triton asks this of each argument of a kernel.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
    Allocation allocation = allocation_at((void*)address);
    if (allocation.type == cudaMemoryTypeUnregistered)
        return CUresult(fail(cudaErrorInvalidValue, "a kernel was given a tensor on the host"));
    if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)value = address;
    else *(int*)value = allocation.device;
    return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    auto copy = [=] { memmove(to, from, size); };
    RETURN_IF_FAILED(write(stream, "copy", (char*)to, (const char*)from, size, copy));
    // CUDA copies to pageable memory before it returns, whatever the caller asked for.
    return allocation_at(to).type == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    RETURN_IF_FAILED(cudaMemcpyAsync(to, from, size, kind, nullptr));
    return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
    return write(stream, "memset", (char*)to, nullptr, size, [=] { memset(to, value, size); });
}

bool null_gpu_holds_numbers(const void* address) { return allocation_at(address).holds_numbers; }
bool null_gpu_belongs_to_graph(const void* address) { return allocation_at(address).belongs_to_graph; }
}
