// The GPUs that the library can be, and which of them a process sees.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <sstream>

#include "null_gpu.h"

namespace {
struct Model {
    const char *key, *name;
    int major, minor, memory_mib, multiprocessors, threads_per_multiprocessor;
    int shared_kib_per_block, shared_kib_per_multiprocessor, l2_mib;
};
constexpr Model MODELS[] = {
    {"T4", "Tesla T4", 7, 5, 14913, 40, 1024, 64, 64, 4},
    {"A100", "NVIDIA A100-SXM4-80GB", 8, 0, 81153, 108, 2048, 163, 164, 40},
    {"RTX4090", "NVIDIA GeForce RTX 4090", 8, 9, 24080, 128, 1536, 99, 100, 72},
    {"RTX5090", "NVIDIA GeForce RTX 5090", 12, 0, 32109, 170, 1536, 99, 100, 96},
    {"H100", "NVIDIA H100 80GB HBM3", 9, 0, 81090, 132, 2048, 227, 228, 50},
    {"B200", "NVIDIA B200", 10, 0, 182632, 148, 2048, 227, 228, 126},
};
thread_local int device;

// Variables are read at each use, because tests fork from a server and set them afterwards.
const char* variable(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

const Model& model() {
    for (auto& each : MODELS)
        if (!strcmp(each.key, variable("NULL_GPU", "H100"))) return each;
    fail(cudaErrorNoDevice, "NULL_GPU must be T4, A100, RTX4090, RTX5090, H100 or B200");
    _Exit(2);
}

std::vector<int> visible_devices() {
    std::vector<int> ids;
    std::istringstream listed(variable("CUDA_VISIBLE_DEVICES", "0"));
    for (int id; listed >> id; listed.ignore()) ids.push_back(id);
    return ids;
}
}  // namespace

int current_device() { return device; }
int device_id(int index) { return visible_devices().at(index); }

size_t total_memory() {
    const char* mib = getenv("NULL_GPU_MEMORY_MIB");
    return size_t(mib ? atol(mib) : model().memory_mib) << 20;
}

int attribute(cudaDeviceAttr which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return model().major;
        case cudaDevAttrComputeCapabilityMinor: return model().minor;
        case cudaDevAttrMultiProcessorCount: return model().multiprocessors;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return model().threads_per_multiprocessor;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return model().shared_kib_per_block << 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return model().shared_kib_per_multiprocessor << 10;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrL2CacheSize: return model().l2_mib << 20;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return 1024;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 16;
        // Nothing is timed, but estimates divide by these.
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate: return 2'000'000;
        case cudaDevAttrGlobalMemoryBusWidth: return 4096;
        default: return 0;
    }
}

extern "C" {
cudaError_t cudaGetDeviceCount(int* number) {
    *number = visible_devices().size();
    return *number ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int index) {
    if (size_t(index) >= visible_devices().size()) return fail(cudaErrorInvalidDevice, "invalid device ordinal");
    device = index;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
    *p = {};
    strcpy(p->name, model().name);
    p->uuid.bytes[0] = p->pciBusID = device_id(index) + 1;
    p->totalGlobalMem = total_memory();
    p->major = model().major;
    p->minor = model().minor;
    p->multiProcessorCount = model().multiprocessors;
    p->maxThreadsPerMultiProcessor = model().threads_per_multiprocessor;
    p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    p->warpSize = attribute(cudaDevAttrWarpSize);
    for (int axis = 0; axis < 3; axis++) {
        p->maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
        p->maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
    }
    p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
    p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    p->unifiedAddressing = p->cooperativeLaunch = p->concurrentKernels = p->canMapHostMemory = 1;
    p->clusterLaunch = p->major >= 9;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) { return *index = device, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return *value = attribute(which), cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int index) {
    snprintf(id, size, "0000:%02x:00.0", device_id(index) + 1);
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

// The driver's view of the same. Its numbers for attributes and errors are the runtime's.
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* number) { return CUresult(cudaGetDeviceCount(number)); }
CUresult cuDeviceGet(CUdevice* found, int index) { return *found = index, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* found) { return cuDeviceGet(found, device); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice index) { return *context = CUcontext(1L + index), CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return cuDevicePrimaryCtxRetain(context, device); }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = last_failure(), CUDA_SUCCESS; }
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }  // NVRTC does without.

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice index) {
    return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(which), index));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* is_active) {
    *flags = 0;
    *is_active = index == device;
    return CUDA_SUCCESS;
}
}
