// Launches of torch's and Triton's kernels, which are checked against the GPU's limits and counted, but not run.
#include <cuda.h>

#include <cstring>
#include <unordered_map>

#include "null_gpu.h"

namespace {
struct Names : std::unordered_map<const void*, const char*> {};
struct Configuration {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};
thread_local std::vector<Configuration> pushed;

cudaError_t launch(const std::string& name, Configuration asked) {
    auto [grid, block, shared_bytes, stream] = asked;
    size_t threads = size_t(block.x) * block.y * block.z;
    bool grid_fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
    if (!grid_fits || !threads || threads > 1024 || shared_bytes > size_t(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)))
        return fail(cudaErrorInvalidConfiguration, "invalid launch configuration of " + name);
    if (!inside_operator && computes_everything())
        return fail(cudaErrorNotSupported, "nothing computes the results of " + name + ". Set NULL_GPU_NO_NUMBERS=1");
    return enqueue(stream, "launch " + name);
}

const char* name_of(const void* kernel) {
    LOCKED;
    return shared<Names>().try_emplace(kernel, "an unknown kernel").first->second;
}
}  // namespace

extern "C" {
// What nvcc's host code calls.
void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, cudaSuccess; }

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
    LOCKED;
    shared<Names>()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed.push_back({grid, block, shared_bytes, stream});
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
    Configuration last = pushed.back();
    pushed.pop_back();
    *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
    return launch(name_of(kernel), {grid, block, shared_bytes, stream});
}

// The runtime
cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
    return launch(name_of(kernel), {grid, block, shared_bytes, stream});
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* asked, const void* kernel, void**) {
    return launch(name_of(kernel), {asked->gridDim, asked->blockDim, asked->dynamicSmemBytes, asked->stream});
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
    *found = {};
    found->maxThreadsPerBlock = 1024;
    found->numRegs = 32;
    int version = 10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
    // torch has no kernels of 8.9, whose GPUs run those of 8.6. CUB refuses a version that it was not built for.
    found->ptxVersion = found->binaryVersion = version == 89 ? 86 : version;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) { return *blocks = 2, cudaSuccess; }

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    return *blocks = 2, cudaSuccess;
}

// The driver, where a function's handle is its name.
CUresult cuModuleLoadData(CUmodule* module, const void*) { return *module = CUmodule(1), CUDA_SUCCESS; }
CUresult cuModuleLoad(CUmodule* module, const char* path) { return cuModuleLoadData(module, path); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
    return *function = CUfunction(strdup(name)), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void**, void**) {
    return CUresult(launch((char*)function, {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream}));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* asked, CUfunction function, void**, void**) {
    return cuLaunchKernel(function, asked->gridDimX, asked->gridDimY, asked->gridDimZ, asked->blockDimX, asked->blockDimY,
                          asked->blockDimZ, asked->sharedMemBytes, asked->hStream, nullptr, nullptr);
}

// For a Triton kernel that has not been compiled.
cudaError_t null_gpu_launch(cudaStream_t stream, const char* name, unsigned x, unsigned y, unsigned z) {
    return launch(name, {{x, y, z}, {}, 0, stream});
}
}
