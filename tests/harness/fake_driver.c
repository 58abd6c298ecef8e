/* Stands in for libcuda and libnvidia-ml on a machine with no GPU. It has two devices, and runs
   nothing: events read the host's clock, and `ruin_context` does what a faulty kernel would. */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { DEVICES = 2, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };
static int ruin, primary_context;
static __thread void *current_context;

void ruin_context(void) { ruin = ILLEGAL_ADDRESS; }

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int index) {
  *device = index;
  return index < DEVICES ? 0 : INVALID_DEVICE;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &primary_context; return 0; }
int cuCtxSetCurrent(void *context) { current_context = context; return 0; }
int cuCtxSynchronize(void) { return ruin; }
int cuEventCreate(struct timespec **event, unsigned flags) {
  *event = malloc(sizeof **event);
  return current_context == &primary_context ? 0 : INVALID_CONTEXT;
}
int cuEventRecord(struct timespec *event, void *stream) {
  clock_gettime(CLOCK_MONOTONIC, event);
  return ruin;
}
int cuEventSynchronize(struct timespec *event) { return ruin; }
int cuEventElapsedTime(float *millis, struct timespec *start, struct timespec *end) {
  *millis = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) / 1e6;
  return 0;
}
int cuGetErrorName(int result, const char **name) {
  *name = result == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
  return 0;
}

/* A device's handle is its index plus one. The second cannot measure power. */
enum { NOT_SUPPORTED = 3 };
typedef unsigned long long Count;
struct Memory { unsigned version; Count total, reserved, free, used; };

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = DEVICES; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return 0; }
int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) {
  snprintf(uuid, size, "GPU-%s", device == 1 ? "aaaa" : "bbbb");
  return 0;
}
int nvmlDeviceGetMemoryInfo_v2(long device, struct Memory *memory) {
  memory->total = 16ULL << 30;
  memory->used = (Count)device << 30;
  return 0;
}
int nvmlDeviceGetUtilizationRates(long device, unsigned percent[2]) {
  percent[0] = 25 * device;
  return 0;
}
int nvmlDeviceGetPowerUsage(long device, unsigned *milliwatts) {
  *milliwatts = 70500;
  return device == 1 ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetEnforcedPowerLimit(long device, unsigned *milliwatts) {
  *milliwatts = 300000;
  return device == 1 ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetTotalEnergyConsumption(long device, Count *millijoules) {
  static Count spent = 5000000;
  *millijoules = spent += 1000;
  return device == 1 ? 0 : NOT_SUPPORTED;
}
