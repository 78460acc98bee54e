// A CUDA runtime whose device memory is the host's memory. It launches no kernel: kernels.py does the arithmetic.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define DEVICE_BYTES 85e9
#define MAX_PINNED_BLOCKS 65536

// As in real CUDA, a call fails in a process that was forked after the first call.
#define REFUSE_IF_FORKED             \
  if (!owner) owner = getpid();      \
  if (owner != getpid()) return cudaErrorInitializationError

// For a call that has nothing to do where all work is done at once.
#define NO_WORK(name, ...)           \
  cudaError_t name(__VA_ARGS__) {    \
    REFUSE_IF_FORKED;                \
    return cudaSuccess;              \
  }

static pid_t owner;
static int current_device;
static cudaError_t last_error;
static struct { char *start; size_t size; } pinned[MAX_PINNED_BLOCKS];
static int pinned_count;

// Devices

// As many as CUDA_VISIBLE_DEVICES lists, and one if it is unset.
cudaError_t cudaGetDeviceCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible || *visible;
  for (; visible && *visible; visible++) *count += *visible == ',';
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int *device) {
  REFUSE_IF_FORKED;
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  REFUSE_IF_FORKED;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = 13000;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  REFUSE_IF_FORKED;
  *properties = (struct cudaDeviceProp){
      .name = "stand-in for an H100",
      .major = 9,
      .totalGlobalMem = DEVICE_BYTES,
      .multiProcessorCount = 132,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 232448,
      .sharedMemPerMultiprocessor = 233472,
      .l2CacheSize = 50 << 20,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = 1;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = owner != 0;
  return 0;
}

int cuCtxGetCurrent(void **context) {
  *context = &owner;
  return 0;
}

// Errors

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// Every launch begins with this call. A kernel that kernels.py has not replaced must fail, and not leave garbage.
int __cudaPushCallConfiguration() {
  last_error = cudaErrorNotSupported;
  return 1;
}

// Memory

// A page takes memory only once it is written, so a full-size model fits as long as its arithmetic is skipped.
static void *reserve(size_t size) {
  return mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  REFUSE_IF_FORKED;
  *free = *total = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  REFUSE_IF_FORKED;
  *pointer = reserve(size);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  REFUSE_IF_FORKED;
  int block = __sync_fetch_and_add(&pinned_count, 1);
  pinned[block].start = *pointer = reserve(size);
  pinned[block].size = size;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  REFUSE_IF_FORKED;
  memset(attributes, 0, sizeof *attributes);
  for (int block = 0; block < pinned_count; block++) {
    size_t offset = (const char *)pointer - pinned[block].start;
    if (offset < pinned[block].size) attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  REFUSE_IF_FORKED;
  memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  REFUSE_IF_FORKED;
  memset(to, value, size);
  return cudaSuccess;
}

NO_WORK(cudaFree, void *pointer)
NO_WORK(cudaFreeHost, void *pointer)

// Streams

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  REFUSE_IF_FORKED;
  *stream = aligned_alloc(64, 64);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0;
  *highest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) { return cudaSuccess; }

NO_WORK(cudaDeviceSynchronize, void)
NO_WORK(cudaStreamSynchronize, cudaStream_t stream)
NO_WORK(cudaStreamQuery, cudaStream_t stream)
NO_WORK(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags)

// Events. Each is the time at which it was recorded, in milliseconds.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  REFUSE_IF_FORKED;
  *event = calloc(1, sizeof(double));
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  REFUSE_IF_FORKED;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *(double *)event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  REFUSE_IF_FORKED;
  *milliseconds = *(double *)end - *(double *)start;
  return cudaSuccess;
}

NO_WORK(cudaEventDestroy, cudaEvent_t event)
NO_WORK(cudaEventQuery, cudaEvent_t event)
NO_WORK(cudaEventSynchronize, cudaEvent_t event)
