// Preloaded into a test's server. While the file $FAILING_DISK/sync exists, syncing fails;
// while $FAILING_DISK/full exists, so does every write to a regular file.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static int fails(const char *fault, int descriptor, int error) {
    char path[4096];
    struct stat file;
    if (descriptor <= 2 || fstat(descriptor, &file) || !S_ISREG(file.st_mode)) return 0;
    snprintf(path, sizeof path, "%s/%s", getenv("FAILING_DISK"), fault);
    if (access(path, F_OK)) return 0;
    errno = error;
    return 1;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

int fsync(int d) { return fails("sync", d, EIO) ? -1 : REAL(fsync)(d); }
int fdatasync(int d) { return fails("sync", d, EIO) ? -1 : REAL(fdatasync)(d); }
ssize_t write(int d, const void *data, size_t size) {
    return fails("full", d, ENOSPC) ? -1 : REAL(write)(d, data, size);
}
ssize_t pwrite64(int d, const void *data, size_t size, off64_t at) {
    return fails("full", d, ENOSPC) ? -1 : REAL(pwrite64)(d, data, size, at);
}
