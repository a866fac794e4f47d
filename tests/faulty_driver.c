/* An OpenCL driver that goes wrong on request, and otherwise passes every call to a real one.
 *
 * It takes its orders from the files beside it: `real` names the real driver, `memory` caps the
 * bytes in buffers, and a file named after a stage holds one letter for each fault to come there.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ALLOCATION_FAILURE = -4, OUT_OF_RESOURCES = -5, INVALID_VALUE = -30, USE_HOST_PTR = 8 };

/* Positions in the ICD dispatch table */
enum {
    PLATFORM_INFO = 1, CONTEXT = 4, BUFFER = 14, RELEASE_BUFFER = 18, BUILD = 30,
    RELEASE_EVENT = 44, READ = 48, WRITE = 49, LAUNCH = 59, ON_FREE = 83, ENTRIES
};

/* Every argument is an integer or a pointer, and a callee ignores those that it does not take. */
#define PARAMETERS long a, long b, long c, long d, long e, long f, long g, long h, long i
#define ARGUMENTS a, b, c, d, e, f, g, h, i
typedef long (*Call)(PARAMETERS);

static Call real[ENTRIES];
static atomic_long allocated;
static int broken;

static int open_order(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", FOLDER, name);
    return open(path, O_RDWR | O_CLOEXEC);
}

static char *read_order(const char *name, char text[static 4096]) {
    int fd = open_order(name);
    text[fd < 0 ? 0 : read(fd, text, 4095)] = 0;
    close(fd);
    return text;
}

static char next_fault(const char *stage) {
    char letter = 0;
    int fd = open_order(stage);
    if (fd < 0) return 0;
    flock(fd, LOCK_EX);
    off_t last = lseek(fd, -1, SEEK_END);
    if (last >= 0 && (read(fd, &letter, 1) < 1 || ftruncate(fd, last))) abort();
    close(fd);
    return letter;
}

static long python(const char *function) { return ((long (*)(void))dlsym(RTLD_DEFAULT, function))(); }

/* Suffer the stage's next fault, if it has one. Gives the OpenCL status to return. */
int strike(const char *stage) {
    switch (next_fault(stage)) {
    case 'e': return INVALID_VALUE;
    case 'x': _exit(3);
    case 's': *(volatile int *)0 = 0; break;
    case 'k': kill(getpid(), SIGKILL); break;
    case 'b': broken = 1; break;
    case 'f':
        python("PyGILState_Ensure");
        for (;;) pause();
    case 'h':
        if ((int)python("PyGILState_Check")) python("PyEval_SaveThread");
        for (;;) pause();
    }
    return broken ? OUT_OF_RESOURCES : 0;
}

#define FAULTY(name, stage, entry) \
    static long name(PARAMETERS) { return strike(stage) ?: real[entry](ARGUMENTS); }

FAULTY(build, "build", BUILD)
FAULTY(upload, "upload", WRITE)
FAULTY(launch, "launch", LAUNCH)
FAULTY(download, "download", READ)
FAULTY(release_event, "release", RELEASE_EVENT)
FAULTY(release_buffer, "free", RELEASE_BUFFER)

static long create_context(PARAMETERS) {
    return (*(int *)f = strike("start")) ? 0 : real[CONTEXT](ARGUMENTS);
}

static void freed(void *buffer, void *size) { allocated -= (long)size; }

static long create_buffer(PARAMETERS) {
    char text[4096];
    long limit = atol(read_order("memory", text)), size = b & USE_HOST_PTR ? 0 : c;
    if (limit && allocated + size > limit) {
        *(int *)e = ALLOCATION_FAILURE;
        return 0;
    }
    long buffer = real[BUFFER](ARGUMENTS);
    if (buffer) {
        allocated += size;
        real[ON_FREE](buffer, (long)freed, size, 0, 0, 0, 0, 0, 0);
    }
    return buffer;
}

static void intercept(Call *table) {
    long page = getpagesize(), start = (long)table & -page;
    mprotect((void *)start, (long)(table + ENTRIES) - start, PROT_READ | PROT_WRITE);
    memcpy(real, table, sizeof real);
    table[CONTEXT] = create_context;
    table[BUFFER] = create_buffer;
    table[RELEASE_BUFFER] = release_buffer;
    table[BUILD] = build;
    table[RELEASE_EVENT] = release_event;
    table[READ] = download;
    table[WRITE] = upload;
    table[LAUNCH] = launch;
}

/* The loader's first call to a driver. */
void *clGetExtensionFunctionAddress(const char *name) {
    static void *(*find)(const char *);
    if (!find) {
        char text[4096];
        Call **platform;
        if (strike("load")) return NULL;
        find = dlsym(dlopen(read_order("real", text), RTLD_LAZY), "clGetExtensionFunctionAddress");
        ((int (*)(int, void *, void *))find("clIcdGetPlatformIDsKHR"))(1, &platform, NULL);
        intercept(*platform);
    }
    return strcmp(name, "clGetPlatformInfo") ? find(name) : real[PLATFORM_INFO];
}
