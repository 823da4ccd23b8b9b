/* The library that runs inside llama.cpp's process. It needs neither Python nor llama.cpp to build.
 *
 * It only reads clocks and copies counts and shapes into a ring. Whoever reads the ring names, costs
 * and exports them: the launcher of `opscope run`, which preloads us, or bindings.py, which loads us.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "../../../core/native/counters.h"
#include "ring.h"
#include "library.h"
#include "redirect.h"
#include "graphs.h"
#include "steps.h"

#define EXPORTED __attribute__((visibility("default")))

static void forget_parent(void) {
    leave_ring();
    for (int at = 0; at < MAX_CONTEXTS; at++) contexts[at] = NULL;
    sampling.context = NULL, detail = NULL, follows_all = false;
}

static bool find_functions(void *library) {
    bool has_all = true;
#define FIND(result, name, ...) has_all &= (real.name = dlsym(library, #name)) != NULL;
    FOR_OPS(FIND)
    if (!has_all) tensors = UNUSABLE;
    HOOKED(FIND)
    has_all = true;
    NEEDED(FIND)
    dlerror(); /* or the program would take ours for its own */
    return has_all && has_usual_batch();
}

/* Returns a descriptor of a new ring, or -1. `library` is a handle of libllama, or of the program. */
EXPORTED int opscope_attach(void *library) {
    static enum { NEW, KNOWN, ODD } release;
    int file = ring ? -1 : open_ring();
    if (file < 0) return file;
    if (release == NEW) {
        pthread_atfork(NULL, NULL, forget_parent);
        is_in_global_scope = library == RTLD_DEFAULT;
        release = find_functions(library) ? KNOWN : ODD;
    }
    if (release == KNOWN) redirect_calls();
    else ring->problems |= ODD_LIBRARY;
    return file;
}

/* For callers that have no table of imports. NULL if the release lacks that function. */
EXPORTED void *opscope_hook(const char *name) {
    const struct hook *hook = hook_named(name);
    return hook && *hook->real ? hook->ours : NULL;
}

/* Starts or stops counting a context. Returns its number in events, or -1. */
EXPORTED int opscope_follow(void *theirs, bool is_followed) {
    struct context *self = ring && theirs ? find_context(theirs) : NULL;
    if (self && !is_followed) return close_context(self), -1;
    if (!self && is_followed && ring && theirs) self = open_context(theirs);
    if (self && !self->is_announced) announce(self);
    return self ? self->index : -1;
}

/* Sends the secret, our command line, which names the model, and the ring. */
static bool greet(int connection, const char *secret, int ring_file) {
    char command[8192];
    int file = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, command, sizeof command);
    if (file >= 0) close(file);
    struct iovec parts[] = {{(void *)secret, strlen(secret) + 1}, {command, length > 0 ? length : 0}};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof ring_file)] = {0};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof ring_file), header->cmsg_level = SOL_SOCKET, header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), &ring_file, sizeof ring_file);
    return sendmsg(connection, &message, MSG_NOSIGNAL) > 0;
}

/* The connection stays open and unused, so that the launcher can tell when this process ends. */
static void join_launcher(const char *where) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char secret[65];
    int launcher;
    if (sscanf(where, "%d:%64[^:]:%64s", &launcher, address.sun_path + 1, secret) != 3) return;
    if (getppid() == launcher) prctl(PR_SET_PDEATHSIG, 0); /* the server outlives a launcher that dies */
    int opened = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), file = -1;
    int connection = fcntl(opened, F_DUPFD_CLOEXEC, STDERR_FILENO + 1); /* stdout may be closed */
    if (opened >= 0) close(opened);
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    if (connection >= 0 && !connect(connection, (struct sockaddr *)&address, length))
        file = opscope_attach(RTLD_DEFAULT);
    follows_all = file >= 0 && greet(connection, secret, file);
    if (file >= 0) close(file);
    if (connection >= 0 && !follows_all) close(connection), leave_ring();
}

/* AddressSanitizer ends a program if it is not the first library. We replace nothing that it does. */
EXPORTED __attribute__((no_sanitize_address)) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

__attribute__((constructor)) static void start(void) {
    const char *where = getenv("OPSCOPE_LLAMA_CPP");
    int saved = errno;
    if (where && dlsym(RTLD_DEFAULT, "llama_backend_init")) join_launcher(where);
    dlerror();
    errno = saved;
}
