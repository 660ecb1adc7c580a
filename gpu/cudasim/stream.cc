// Streams and events. Nothing runs until something waits for it: not on a free, and not on a query.
#include <condition_variable>
#include <thread>

#include "memory.h"

using namespace sim;

namespace {

std::shared_ptr<CUstream_st> find_stream(CUctx_st& context, CUstream handle) {
  // Only CU_STREAM_LEGACY names the default stream here, so that an uninitialised null handle is caught.
  if (handle == CU_STREAM_LEGACY && !context.streams.count(handle)) context.streams[handle] = std::make_shared<CUstream_st>();
  auto found = context.streams.find(handle);
  require(found != context.streams.end(), CUDA_ERROR_INVALID_HANDLE, "not a stream made in the current context");
  return found->second;
}

// Lets go of the lock for a while, so that streams run side by side.
struct Unlocked {
  Unlocked() { lock.unlock(); }
  ~Unlocked() { lock.lock(); }
};

// Runs the stream's queued work, and stops early once *enough is true. The caller holds stream.running, and not the lock.
void advance(CUctx_st& context, CUstream_st& stream, const std::atomic<bool>* enough) {
  running_context = &context;
  while (!enough || !*enough) {
    std::unique_lock guard(lock);
    if (context.fault) stream.queue.clear();
    if (stream.queue.empty()) return;
    auto work = std::move(stream.queue.front());
    stream.queue.pop_front();
    guard.unlock();
    work();
  }
}

void run(CUctx_st& context, CUstream_st& stream, const std::atomic<bool>* enough) {
  Unlocked unlocked;
  std::lock_guard one_at_a_time(stream.running);
  advance(context, stream, enough);
}

// Runs another stream up to an event, from within queued work. Blocking on that stream could deadlock:
// the thread that runs it may pass the event and then wait for this one.
void catch_up(CUctx_st& context, const CUevent_st& event) {
  while (!*event.reached) {
    std::unique_lock one_at_a_time(event.stream->running, std::try_to_lock);
    if (one_at_a_time) return advance(context, *event.stream, event.reached.get());
    std::this_thread::yield();
  }
}

bool stalled;
std::condition_variable_any resumed;

void drain(CUctx_st& context, std::shared_ptr<CUstream_st> stream, const std::atomic<bool>* enough = nullptr) {
  counters.waits++;
  resumed.wait(lock, [] { return !stalled; });
  try {
    run(context, *stream, enough);
  } catch (const Failure& failure) {
    context.fault = failure.code;
    stream->queue.clear();
    throw;
  }
}

CUevent_st& find_event(CUctx_st& context, CUevent handle) {
  require(context.events.count(handle), CUDA_ERROR_INVALID_HANDLE, "not an event made in the current context");
  return *handle;
}

}  // namespace

void sim::enqueue(CUctx_st& context, CUstream stream, std::function<void()> work) {
  find_stream(context, stream)->queue.push_back(std::move(work));
}

void cudasim_stall(int on) {
  std::lock_guard guard(lock);
  stalled = on;
  resumed.notify_all();
}

EXPORT CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_SUPPORTED, "only non-blocking streams are simulated");
    auto stream = std::make_shared<CUstream_st>();
    *handle = stream.get();
    context.streams[*handle] = stream;
  });
}

// Work that another thread queues during the wait stays undone.
EXPORT CUresult cuStreamSynchronize(CUstream handle) {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    auto reached = std::make_shared<std::atomic<bool>>(false);
    enqueue(context, handle, [=] { *reached = true; });
    drain(context, find_stream(context, handle), reached.get());
  });
}

EXPORT CUresult cuStreamDestroy(CUstream handle) {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    require(find_stream(context, handle)->queue.empty(), CUDA_ERROR_ILLEGAL_STATE, "nothing waited for the stream's work");
    context.streams.erase(handle);
  });
}

EXPORT CUresult cuCtxSynchronize() {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    auto streams = context.streams;  // a copy, since draining lets go of the lock
    for (auto& [handle, stream] : streams) drain(context, stream);
  });
}

// Graph capture is not simulated, so the mode is stored and has no effect.
EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  static thread_local CUstreamCaptureMode kept = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return call(__func__, Kind::starts, [&] {
    require(*mode == CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_NOT_SUPPORTED, "only the relaxed mode is simulated");
    std::swap(*mode, kept);
  });
}

EXPORT CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    require((flags & ~CU_EVENT_BLOCKING_SYNC) == CU_EVENT_DISABLE_TIMING, CUDA_ERROR_NOT_SUPPORTED,
            "only events without timing are simulated");
    auto event = std::make_unique<CUevent_st>();
    *handle = event.get();
    context.events[*handle] = std::move(event);
  });
}

EXPORT CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    auto reached = std::make_shared<std::atomic<bool>>(false);
    find_event(context, handle) = {find_stream(context, stream), reached};
    enqueue(context, stream, [=] { *reached = true; });
  });
}

// Work that was queued after the event stays undone.
EXPORT CUresult cuEventSynchronize(CUevent handle) {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    CUevent_st event = find_event(context, handle);
    if (event.stream) drain(context, event.stream, event.reached.get());
  });
}

// A query runs no work, so an event is ready only after a wait that needed it.
EXPORT CUresult cuEventQuery(CUevent handle) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    const CUevent_st& event = find_event(context, handle);
    require(!event.stream || *event.reached, CUDA_ERROR_NOT_READY, "");
  });
}

// The stream waits for what the event holds now, even if it is later recorded again or destroyed.
EXPORT CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned flags) {
  return call_in_context(__func__, Kind::starts, [&](CUctx_st& context) {
    require(flags == CU_EVENT_WAIT_DEFAULT, CUDA_ERROR_NOT_SUPPORTED, "flags are not simulated");
    CUevent_st event = find_event(context, handle);
    require(event.stream != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the event was never recorded");
    enqueue(context, stream, [&context, event] { catch_up(context, event); });
  });
}

EXPORT CUresult cuEventDestroy(CUevent handle) {
  return call_in_context(__func__, Kind::finishes, [&](CUctx_st& context) {
    find_event(context, handle);
    context.events.erase(handle);
  });
}
