// What tests can ask of the simulated driver, beyond the CUDA driver API.
#pragma once

// If CUDASIM_COUNTERS names a file, the process keeps its counters there, for another process to read.
struct cudasim_counters {
  // Since the process started. Uploads and downloads are the asynchronous ones.
  long calls, allocations, launches, waits, uploads, uploaded_bytes, downloads, downloaded_bytes;
  long contexts, device_bytes, pinned_bytes;  // now
};

#ifdef __cplusplus
extern "C" {
#endif

// Makes the nth call from now fail with that CUresult; 0 cancels. CUDA_ERROR_ILLEGAL_ADDRESS
// also ends the current context, as a crash in a kernel does.
__attribute__((visibility("default"))) void cudasim_fail(long nth, int code);
// While it is on, cuMemMap succeeds but maps other memory than it was asked to.
__attribute__((visibility("default"))) void cudasim_mismap(int on);
// While it is on, every wait blocks, as it does on a GPU that is busy with another process.
__attribute__((visibility("default"))) void cudasim_stall(int on);
__attribute__((visibility("default"))) struct cudasim_counters cudasim_count(void);

#ifdef __cplusplus
}
#endif
