/* Stands in for NVIDIA's libnvidia-ml.so.1, with two GPUs. The file that FAKE_NVML names has a line
 * for each process: the GPU, the process and its bytes. With no such file, the GPUs are lost.
 * They are busy while the file that FAKE_NVML_BUSY names exists. */

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

struct process {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

struct utilization {
  unsigned gpu, memory;
};

static unsigned gpus[] = {0, 1};

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **device) {
  if (index > 1) return INVALID_ARGUMENT;
  *device = &gpus[index];
  return SUCCESS;
}

/* As on real hosts, a device file's number need not be the GPU's. */
int nvmlDeviceGetMinorNumber(const unsigned *device, unsigned *minor) {
  *minor = *device + 4;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(const unsigned *device, unsigned *count,
                                            struct process *found) {
  FILE *file = fopen(getenv("FAKE_NVML"), "r");
  if (!file) return GPU_IS_LOST;
  unsigned room = *count, gpu;
  struct process next = {0, 0, -1, -1};
  for (*count = 0; fscanf(file, "%u %u %llu", &gpu, &next.pid, &next.bytes) == 3;) {
    if (gpu == *device && (*count)++ < room) found[*count - 1] = next;
  }
  fclose(file);
  return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(const unsigned *device, unsigned *count,
                                             struct process *found) {
  return nvmlDeviceGetComputeRunningProcesses_v3(device, count, found);
}

int nvmlDeviceGetUtilizationRates(const unsigned *device, struct utilization *percent) {
  const char *flag = getenv("FAKE_NVML_BUSY");
  percent->gpu = percent->memory = flag && access(flag, F_OK) == 0 ? 100 : 0;
  return SUCCESS;
}
