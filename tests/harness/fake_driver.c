/* Stands in for libcuda and libnvidia-ml on a machine with no GPU. It has two devices, and runs
   nothing: events read the host's clock, and `ruin_context` does what a faulty kernel would.

   FAKE_GPUS     the number of devices
   FAKE_MIG      if set, the second GPU is split, and the devices after the first are its instances
   FAKE_CUDA     the version that the driver supports, such as 12080
   FAKE_FAULT    what cuInit returns, or `hang` or `crash`; or `memory`, which spoils each copy */

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700 };
enum { DRIVER_MISMATCH = 803, MAX_DEVICES = 4, UUID_CHARS = 41 };
static int ruin, primary_context;
static __thread void *current_context;

void ruin_context(void) { ruin = ILLEGAL_ADDRESS; }

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static int has_fault(const char *name) {
  return getenv("FAKE_FAULT") && !strcmp(getenv("FAKE_FAULT"), name);
}
static int is_mig(int device) { return device > 0 && getenv("FAKE_MIG"); }

/* The UUIDs are all `a` for the first device, all `b` for the second, and so on. The GPU that is
   split has all `f`, and NVML knows it as device 5. */
enum { SPLIT_GPU = 5 };
static void spell_uuid(int device, char *text) {
  strcpy(text, is_mig(device) && device != SPLIT_GPU ? "MIG-" : "GPU-");
  for (int at = 0; at < 36; at++)
    text[4 + at] = at == 8 || at == 13 || at == 18 || at == 23 ? '-' : 'a' + device;
  text[UUID_CHARS - 1] = 0;
}

/* As CUDA does, this reads CUDA_VISIBLE_DEVICES up to its first entry that names no device. */
static int list_visible(int visible[MAX_DEVICES]) {
  int installed = setting("FAKE_GPUS", 2), count = 0;
  char entries[256], uuid[UUID_CHARS], *rest;
  snprintf(entries, sizeof entries, "%s", getenv("CUDA_VISIBLE_DEVICES") ?: "0,1,2,3");
  for (char *entry = strtok_r(entries, ", ", &rest); entry; entry = strtok_r(NULL, ", ", &rest)) {
    int device = 0;
    for (; device < installed; device++) {
      spell_uuid(device, uuid);
      if ((entry[0] == '0' + device && !entry[1]) || !strncmp(uuid, entry, strlen(entry))) break;
    }
    if (device == installed || count == MAX_DEVICES) break;
    visible[count++] = device;
  }
  return count;
}

int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA", 13000); return 0; }
int cuInit(unsigned flags) {
  int visible[MAX_DEVICES];
  while (has_fault("hang")) pause();
  if (has_fault("crash")) raise(SIGSEGV);
  return setting("FAKE_FAULT", 0) ?: list_visible(visible) ? 0 : NO_DEVICE;
}
int cuDeviceGetCount(int *count) {
  int visible[MAX_DEVICES];
  *count = list_visible(visible);
  return 0;
}
int cuDeviceGet(int *device, int index) {
  int visible[MAX_DEVICES];
  if (index >= list_visible(visible)) return INVALID_DEVICE;
  *device = visible[index];
  return 0;
}
int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, is_mig(device) ? "Fake GPU MIG 1g.16gb" : "Fake GPU");
  /* Layers that share a GPU among containers print from inside the driver. */
  return write(1, "chatter\n", 8) < 0;
}
int cuDeviceGetUuid_v2(char uuid[16], int device) { memset(uuid, 0xaa + 0x11 * device, 16); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 16ULL << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? 8 : 6;
  return 0;
}
int cuMemAlloc_v2(void **memory, size_t bytes) {
  *memory = malloc(bytes);
  return current_context == &primary_context ? 0 : INVALID_CONTEXT;
}
int cuMemFree_v2(void *memory) { free(memory); return 0; }
int cuMemcpyHtoD_v2(void *to, void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t bytes) {
  memcpy(to, from, bytes);
  if (has_fault("memory")) memset(to, 0, bytes / 2);
  return 0;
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
  *name = result == ILLEGAL_ADDRESS   ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : result == NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
          : result == DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
                                      : NULL;
  return 0;
}
int cuGetErrorString(int result, const char **text) {
  *text = result == NO_DEVICE ? "no CUDA-capable device is detected" : NULL;
  return 0;
}

/* A device's handle is its index plus one. Only the first and the split GPU measure power. */
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6 };
typedef unsigned long long Count;
struct Memory { unsigned version; Count total, reserved, free, used; };

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) {
  spell_uuid(device - 1, uuid);
  return 0;
}
int nvmlDeviceGetHandleByUUID(const char *wanted, long *device) {
  char uuid[UUID_CHARS];
  for (*device = 1; *device <= setting("FAKE_GPUS", 2); ++*device) {
    spell_uuid(*device - 1, uuid);
    if (!strcmp(uuid, wanted)) return 0;
  }
  return NOT_FOUND;
}
int nvmlDeviceIsMigDeviceHandle(long device, unsigned *answer) {
  *answer = is_mig(device - 1);
  return getenv("FAKE_MIG") ? 0 : NOT_SUPPORTED; /* nvml.h allows this of a GPU without MIG. */
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(long device, long *whole) {
  *whole = SPLIT_GPU + 1;
  return 0;
}
int nvmlDeviceGetMemoryInfo_v2(long device, struct Memory *memory) {
  memory->total = 16ULL << 30;
  memory->used = (Count)device << 30;
  return 0;
}
int nvmlDeviceGetUtilizationRates(long device, unsigned percent[2]) {
  percent[0] = 25 * device;
  return is_mig(device - 1) ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetPowerUsage(long device, unsigned *milliwatts) {
  *milliwatts = 70500;
  return device == 1 || device == SPLIT_GPU + 1 ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetEnforcedPowerLimit(long device, unsigned *milliwatts) {
  *milliwatts = 300000;
  return device == 1 || device == SPLIT_GPU + 1 ? 0 : NOT_SUPPORTED;
}
int nvmlDeviceGetTotalEnergyConsumption(long device, Count *millijoules) {
  static Count spent = 5000000;
  *millijoules = spent += 1000;
  return device == 1 || device == SPLIT_GPU + 1 ? 0 : NOT_SUPPORTED;
}
