// Modules and launches. The PTX is not run, but a kernel must be in it, with the parameters that its source has.
#include "driver.h"
#include "kernel.h"

using namespace sim;

namespace {

CUmod_st& find_module(CUctx_st& context, CUmodule handle) {
  auto found = context.modules.find(handle);
  require(found != context.modules.end(), CUDA_ERROR_INVALID_HANDLE, "not a module of the current context");
  return *found->second;
}

bool is_loaded(CUctx_st& context, CUfunction function) {
  for (auto& module : context.modules) {
    for (auto& entry : module.second->functions) {
      if (&entry.second == function) return true;
    }
  }
  return false;
}

size_t occurrences(const std::string& text, const char* word) {
  size_t count = 0;
  for (size_t at = text.find(word); at != text.npos; at = text.find(word, at + 1)) count++;
  return count;
}

}  // namespace

EXPORT CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    require(!simulates("no-ptx-compiler"), CUDA_ERROR_JIT_COMPILER_NOT_FOUND, "");
    auto module = std::make_unique<CUmod_st>();
    module->ptx = static_cast<const char*>(image);
    require(module->ptx.find("\n.version 8.0\n.target sm_70\n") != std::string::npos, CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            "not PTX for the oldest driver and GPU that are supported");
    *handle = module.get();
    context.modules[*handle] = std::move(module);
  });
}

EXPORT CUresult cuModuleUnload(CUmodule handle) {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    find_module(context, handle);
    context.modules.erase(handle);
  });
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    CUmod_st& module = find_module(context, handle);
    size_t start = module.ptx.find(".visible .entry " + std::string(name) + "(");
    require(start != std::string::npos, CUDA_ERROR_NOT_FOUND, "the PTX has no such kernel");
    const Kernel* kernel = find_kernel(name);
    require(kernel, CUDA_ERROR_NOT_FOUND, "the source has no such kernel");
    std::string parameters = module.ptx.substr(start, module.ptx.find(')', start) - start);
    require(occurrences(parameters, ".param ") == kernel->arity && occurrences(parameters, ".param .u64 ") == kernel->arity,
            CUDA_ERROR_INVALID_PTX, "the kernel's parameters differ between the PTX and the source");
    *function = &(module.functions[name] = {kernel});
  });
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                               unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                               void** parameters, void** extra) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    require(is_loaded(context, function), CUDA_ERROR_INVALID_HANDLE, "not a function of the current context");
    require(0 < grid_x && grid_x < 1U << 31 && 0 < block_x && block_x <= 1024, CUDA_ERROR_INVALID_VALUE, "bad launch size");
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0 && parameters && !extra,
            CUDA_ERROR_NOT_SUPPORTED, "only one dimension, no shared memory and plain parameters are simulated");
    const Kernel* kernel = function->kernel;
    Launch launch{grid_x, block_x, uint64_t(counters.launches + 1), {}};
    for (size_t i = 0; i < kernel->arity; i++) launch.arguments.push_back(*static_cast<unsigned long long*>(parameters[i]));
    bool lost = simulates(std::string("wrong-") + kernel->name);  // the output keeps what it held
    enqueue(context, stream, [kernel, lost, launch = std::move(launch)] {
      if (!lost) kernel->run(launch);
    });
    counters.launches++;
  });
}
