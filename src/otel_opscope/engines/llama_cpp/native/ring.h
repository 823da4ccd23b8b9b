/* The bounded memory that events go through. ring.py reads it, and has the same layouts.
 *
 * The reader takes no lock and is never waited for: an event that does not fit is left out.
 */

enum { RING_BYTES = 8 << 20, HEADER_BYTES = 4096, MAX_CONTEXTS = 32 };

enum event_type { STEP, TOKEN, EMBEDDED, WAITED, RELEASED, COPIED, GRAPH, OPENED, CLOSED };

enum problem {
    ODD_LIBRARY = 1, ODD_TENSOR = 2, ODD_PLAN = 4, UNSEEN_GRAPH = 8, UNSEEN_BARRIER = 16,
    ODD_TICKS = 32, ODD_BATCH = 64, MANY_CONTEXTS = 128
};

struct lane {
    _Atomic int64_t left, gap; /* the reader asks for so many detailed steps, one in every `gap` */
    _Atomic int64_t open_since_ns; /* of the step that is running, or 0 */
};

struct ring {
    _Atomic int64_t written, read; /* in bytes, since the start */
    _Atomic int64_t lost_steps, lost_events, problems;
    struct lane lanes[MAX_CONTEXTS][2]; /* for steps without a prompt, and with one */
    _Alignas(HEADER_BYTES) char events[RING_BYTES];
};

/* Every event starts so. In a STEP, `sequence` is the status; in a COPIED, `start_ns` is the copy. */
struct event { int64_t type, size, context, sequence, start_ns, end_ns; };

static struct ring *ring;
static pthread_mutex_t writers_lock = PTHREAD_MUTEX_INITIALIZER; /* never held over llama.cpp's code */

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Returns a descriptor for the reader, or -1. Its size is sealed, so no access to it can fault. */
static int open_ring(void) {
    int file = memfd_create("opscope", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    struct rlimit most; /* a file over the limit would raise SIGXFSZ */
    void *memory = MAP_FAILED;
    if (file >= 0 && !getrlimit(RLIMIT_FSIZE, &most) && most.rlim_cur >= sizeof *ring &&
        !ftruncate(file, sizeof *ring) && !fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK))
        memory = mmap(NULL, sizeof *ring, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED) return ring = memory, file;
    if (file >= 0) close(file);
    return -1;
}

/* A forked child must not write into its parent's. */
static void leave_ring(void) {
    if (ring) munmap(ring, sizeof *ring);
    ring = NULL;
    pthread_mutex_init(&writers_lock, NULL);
}

/* Graphs may fill only half of it, so that they never crowd out the counts. */
static bool has_room(int64_t size, bool is_graph) {
    return ring->written - ring->read + size <= (is_graph ? RING_BYTES / 2 : RING_BYTES);
}

/* The event's size is a multiple of 8. */
static bool emit(const struct event *event) {
    pthread_mutex_lock(&writers_lock);
    bool fits = has_room(event->size, event->type == GRAPH);
    if (fits) {
        int64_t at = ring->written % RING_BYTES;
        int64_t first = event->size < RING_BYTES - at ? event->size : RING_BYTES - at;
        memcpy(ring->events + at, event, first);
        memcpy(ring->events, (const char *)event + first, event->size - first);
        ring->written += event->size;
    } else if (event->type != GRAPH) {
        ++*(event->type == STEP ? &ring->lost_steps : &ring->lost_events);
    }
    pthread_mutex_unlock(&writers_lock);
    return fits;
}

/* Memory of ours that is reused from step to step. */
struct buffer { void *data; size_t size; };

static void *reserve(struct buffer *buffer, size_t size) {
    if (size <= buffer->size) return buffer->data;
    void *larger = size <= RING_BYTES ? realloc(buffer->data, size) : NULL;
    if (larger) *buffer = (struct buffer){larger, size};
    return larger;
}
