/* For LD_PRELOAD. While the file SLOW_DISK_FLAG exists, each write or sync of a regular file under
 * the folder SLOW_DISK waits, for up to five minutes. Each that waits adds a byte to the flag. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { PAUSE_MICROSECONDS = 10000, MAX_PAUSES = 30000 };

static char folder[PATH_MAX], flag[PATH_MAX];

/* Copied, since Postgres writes its title over its variables. */
__attribute__((constructor)) static void configure(void) {
  if (!getenv("SLOW_DISK") || !getenv("SLOW_DISK_FLAG")) return;
  snprintf(folder, sizeof folder, "%s/", getenv("SLOW_DISK"));
  snprintf(flag, sizeof flag, "%s", getenv("SLOW_DISK_FLAG"));
}

static int is_on_the_disk(int file) {
  struct stat status;
  char link[32], path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  return fstat(file, &status) == 0 && S_ISREG(status.st_mode) &&
         readlink(link, path, sizeof path - 1) > 0 && strncmp(path, folder, strlen(folder)) == 0;
}

static void stall(int file) {
  int earlier = errno, note;
  if (access(flag, F_OK) == 0 && is_on_the_disk(file) &&
      (note = open(flag, O_WRONLY | O_APPEND | O_CLOEXEC)) >= 0) {
    syscall(SYS_write, note, ".", 1);
    close(note);
    for (int pauses = 0; pauses < MAX_PAUSES && access(flag, F_OK) == 0; pauses++) {
      usleep(PAUSE_MICROSECONDS);
    }
  }
  errno = earlier;
}

ssize_t write(int file, const void *bytes, size_t count) {
  stall(file);
  return syscall(SYS_write, file, bytes, count);
}

ssize_t writev(int file, const struct iovec *pieces, int count) {
  stall(file);
  return syscall(SYS_writev, file, pieces, count);
}

int fsync(int file) {
  stall(file);
  return syscall(SYS_fsync, file);
}

int fdatasync(int file) {
  stall(file);
  return syscall(SYS_fdatasync, file);
}
