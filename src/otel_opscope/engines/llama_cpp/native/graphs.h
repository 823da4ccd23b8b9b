/* A detailed step: when each op of a graph ended, and a copy of the graph's names and shapes.
 *
 * The CPU back end calls its abort callback after each op, which we call a tick. With several
 * threads the tick comes before the barrier, so we stamp again behind it: an op lasts until its
 * slowest thread is done.
 */

enum { MAX_SOURCES = 4, MAX_EXPERTS = 4096, COMPUTE_FLAG = 16 };
enum place { ON_CPU, ON_BLAS, ON_DEVICE, ON_OTHER_DEVICE };
/* Which nodes tick depends on the release. Each rule leaves out more, so at most one mapping fits. */
enum tick_rule { FUSED_NORMS, NO_VIEWS, ALL_NODES, TICK_RULES };

/* A GRAPH event is this, then a stamp for each op, then each op followed by its operands. */
struct graph_event { struct event event; char device[128]; };
struct stamp { int64_t start_ns, end_ns, experts; };
struct op { char name[24]; int16_t place, is_timed; int32_t operands; };
struct operand {
    int32_t shape[4];
    int64_t bytes;
    int64_t whole_rows; /* of the tensor that it is a view of */
    char type[8], name[48];
};

struct detail {
    struct buffer stamps_memory, ticking_memory, ticks_memory, event_memory;
    enum tick_rule rule;
    bool is_on_device, is_broken, has_flags, awaits_barrier;
    int64_t context, graphs, overhead_ns;

    void *graph, *split;
    int nodes, next_node;
    struct stamp *stamps;     /* for each node */
    int *ticking, expected;   /* the nodes of the split that we expect to tick */
    int64_t *tick_ns;         /* the split's start, and then each tick */
    int ticks, barriers;
    struct plan own;          /* as the program made it */
};

static _Thread_local struct detail *detail;
static _Atomic int open_details;
static enum { UNCHECKED, USABLE, UNUSABLE } tensors, plans;

static bool is_op(struct tensor *node, const char *name) {
    return !strcmp(real.ggml_op_name(node->op), name);
}

static bool computes(const struct detail *self, struct tensor *node) {
    static const char *const VIEWS[] = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"};
    static _Atomic int8_t is_view[256]; /* by an op's number, which each release changes; 0 is unknown */
    if (!is_view[node->op & 255]) {
        bool found = false;
        for (size_t at = 0; at < sizeof VIEWS / sizeof *VIEWS; at++) found |= is_op(node, VIEWS[at]);
        is_view[node->op & 255] = found ? 1 : -1;
    }
    return is_view[node->op & 255] < 0 && (!self->has_flags || node->flags & COMPUTE_FLAG);
}

static void expect_ticks(struct detail *self, int first, int end, enum tick_rule rule) {
    self->expected = 0;
    for (int at = first; at < end; at++) {
        struct tensor *node = real.ggml_graph_node(self->graph, at);
        if (rule != ALL_NODES && !computes(self, node)) continue;
        if (rule == FUSED_NORMS && at + 1 < end && is_op(node, "RMS_NORM")) {
            struct tensor *next = real.ggml_graph_node(self->graph, at + 1);
            at += next->sources[0] == node && is_op(next, "MUL");
        }
        self->ticking[self->expected++] = at;
    }
}

/* Only now: the memory of the router's choices is soon used for something else. */
static int64_t chosen_experts(const struct tensor *choices) {
    uint64_t seen[MAX_EXPERTS / 64] = {0};
    int64_t count = 0;
    for (int64_t token = 0; choices->data && token < choices->shape[1]; token++)
        for (int64_t at = 0; at < choices->shape[0]; at++) {
            uint32_t expert;
            memcpy(&expert, (char *)choices->data + token * choices->strides[1] + at * choices->strides[0], 4);
            if (expert >= MAX_EXPERTS) return 0;
            count += !(seen[expert / 64] & BIT(expert % 64));
            seen[expert / 64] |= BIT(expert % 64);
        }
    return count;
}

static bool tick(void *data) {
    struct detail *self = data;
    if (self->ticks < self->expected) {
        int at = self->ticking[self->ticks];
        struct tensor *node = real.ggml_graph_node(self->graph, at);
        if (node->sources[2] && is_op(node, "MUL_MAT_ID"))
            self->stamps[at].experts = chosen_experts(node->sources[2]);
    }
    if (++self->ticks <= self->nodes) {
        self->tick_ns[self->ticks] = now();
        self->awaits_barrier = self->own.threads > 1;
    }
    return self->own.after_op && self->own.after_op(self->own.after_op_data);
}

static void on_ggml_barrier(void *pool) {
    real.ggml_barrier(pool);
    if (atomic_load_explicit(&open_details, memory_order_relaxed) && detail && detail->awaits_barrier) {
        detail->tick_ns[detail->ticks] = now();
        detail->awaits_barrier = false;
        detail->barriers++;
    }
}

static bool never_abort(void *unused) { return (void)unused, false; }

static int on_ggml_graph_compute(void *graph, struct plan *plan) {
    struct detail *self = detail;
    if (self && plans == UNCHECKED && plan->threads == 1 && plan->after_op == never_abort &&
        plan->after_op_data == self)
        plans = USABLE;
    if (!self || self->split != graph) return real.ggml_graph_compute(graph, plan);
    self->own = *plan;
    plan->after_op = tick, plan->after_op_data = self;
    self->tick_ns[0] = now();
    int status = real.ggml_graph_compute(graph, plan);
    plan->after_op = self->own.after_op, plan->after_op_data = self->own.after_op_data;
    self->awaits_barrier = false;
    return status;
}

static void *open_arena(void) { return real.ggml_init((struct arena){1 << 16, NULL, false}); }

/* Runs an empty graph on a back end of our own, whose callback we then look for in the plan. */
static void check_plans(void *like) {
    void *device = real.ggml_backend_get_device(like), *arena = open_arena();
    void (*set_callback)(void *, bool (*)(void *), void *) = real.ggml_backend_reg_get_proc_address(
        real.ggml_backend_dev_backend_reg(device), "ggml_backend_set_abort_callback");
    void *backend = arena && set_callback ? real.ggml_backend_dev_init(device, NULL) : NULL;
    if (backend) {
        set_callback(backend, never_abort, detail);
        real.ggml_backend_graph_compute_async(backend, real.ggml_new_graph_custom(arena, 4, false));
        real.ggml_backend_free(backend);
    }
    if (arena) real.ggml_free(arena);
    if (plans == UNCHECKED) plans = UNUSABLE, ring->problems |= ODD_PLAN;
}

static void break_detail(struct detail *self, enum problem problem) {
    self->is_broken = true;
    ring->problems |= problem;
}

static void assign_ticks(struct detail *self, int first, int end) {
    for (enum tick_rule rule = 0; rule < TICK_RULES && self->expected != self->ticks; rule++) {
        expect_ticks(self, first, end, self->rule = rule);
        for (int at = first; at < end; at++) self->stamps[at].experts = 0; /* read too early or late */
    }
    if (self->expected != self->ticks) return break_detail(self, ODD_TICKS);
    if (self->own.threads > 1 && self->barriers < self->ticks - 1) return break_detail(self, UNSEEN_BARRIER);
    for (int at = 0; at < self->ticks; at++) {
        struct stamp *stamp = &self->stamps[self->ticking[at]];
        stamp->start_ns = self->tick_ns[at], stamp->end_ns = self->tick_ns[at + 1];
    }
}

static enum place place_of(void *backend) {
    const char *name = real.ggml_backend_name(backend);
    if (!strcmp(name, "CPU")) return ON_CPU;
    return !strcmp(name, "BLAS") || !strcmp(name, "ZenDNN") ? ON_BLAS : ON_DEVICE;
}

/* The scheduler runs a graph in splits, one after another, each on one back end. */
static int on_ggml_backend_graph_compute_async(void *backend, void *split) {
    struct detail *self = detail;
    if (!self || !self->graph || self->is_broken || self->is_on_device)
        return real.ggml_backend_graph_compute_async(backend, split);
    int64_t since_ns = now();
    int first = self->next_node, end = self->next_node += real.ggml_graph_n_nodes(split);
    enum place place = place_of(backend);
    if (place == ON_CPU && plans == UNCHECKED) check_plans(backend);
    if (end > self->nodes || (end > first && real.ggml_graph_node(split, 0) != real.ggml_graph_node(self->graph, first)))
        break_detail(self, ODD_TICKS);
    self->is_broken |= place == ON_DEVICE || (place == ON_CPU && plans != USABLE);
    if (self->is_broken) return real.ggml_backend_graph_compute_async(backend, split);

    expect_ticks(self, first, end, place == ON_CPU ? self->rule : NO_VIEWS);
    self->split = place == ON_CPU ? split : NULL, self->ticks = self->barriers = 0;
    int64_t start_ns = now();
    int status = real.ggml_backend_graph_compute_async(backend, split);
    int64_t end_ns = now();
    self->split = NULL;
    if (status) self->is_broken = true;
    else if (place == ON_CPU) assign_ticks(self, first, end);
    else if (self->expected) /* BLAS has no ticks, so its products share one time */
        self->stamps[self->ticking[self->expected - 1]] = (struct stamp){start_ns, end_ns, 0};
    self->overhead_ns += start_ns - since_ns + now() - end_ns;
    return status;
}

static void copy_text(char *to, size_t room, const char *from) {
    memcpy(to, from, strnlen(from, room));
}

static void *describe_operand(struct operand *to, struct tensor *tensor, bool is_source) {
    struct tensor *whole = tensor->viewed ? tensor->viewed : tensor;
    *to = (struct operand){.whole_rows = whole->shape[1]};
    to->bytes = real.ggml_type_size(tensor->type);
    for (int axis = 0; axis < 4; axis++) to->bytes *= to->shape[axis] = tensor->shape[axis];
    to->bytes /= real.ggml_blck_size(tensor->type);
    copy_text(to->type, sizeof to->type, real.ggml_type_name(tensor->type));
    if (!whole->op || !is_source) copy_text(to->name, sizeof to->name, (whole->op ? tensor : whole)->name);
    return to + 1;
}

/* The next micro-batch overwrites the graph, so it is copied at once. */
static bool emit_graph(struct detail *self, void *scheduler) {
    int64_t count = 0;
    for (int at = 0; at < self->nodes; at++)
        if (computes(self, real.ggml_graph_node(self->graph, at))) self->ticking[count++] = at;
    size_t each = sizeof(struct stamp) + sizeof(struct op) + (1 + MAX_SOURCES) * sizeof(struct operand);
    struct graph_event *made = reserve(&self->event_memory, sizeof *made + count * each);
    if (!made) return false;
    *made = (struct graph_event){.event = {.type = GRAPH, .context = self->context, .sequence = count}};
    struct stamp *stamps = (struct stamp *)(made + 1);
    void *end = stamps + count, *backend = NULL, *device = NULL;
    enum place place = ON_CPU;
    for (int at = 0; at < count; at++) {
        struct tensor *node = real.ggml_graph_node(self->graph, self->ticking[at]);
        void *its = real.ggml_backend_sched_get_tensor_backend(scheduler, node);
        if (its && its != backend && (place = place_of(backend = its)) == ON_DEVICE) {
            if (device && device != backend) place = ON_OTHER_DEVICE;
            else device = backend;
        }
        stamps[at] = self->stamps[self->ticking[at]];
        struct op *op = end;
        *op = (struct op){.place = place, .is_timed = stamps[at].end_ns != 0, .operands = 1};
        copy_text(op->name, sizeof op->name, real.ggml_op_desc(node));
        end = describe_operand((struct operand *)(op + 1), node, false);
        for (; op->operands <= MAX_SOURCES && node->sources[op->operands - 1]; op->operands++)
            end = describe_operand(end, node->sources[op->operands - 1], true);
    }
    if ((self->is_on_device = device))
        copy_text(made->device, sizeof made->device,
                  real.ggml_backend_dev_description(real.ggml_backend_get_device(device)));
    made->event.size = (char *)end - (char *)made;
    return emit(&made->event);
}

static int on_ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    struct detail *self = detail;
    if (!self || (self->is_broken && self->graphs))
        return real.ggml_backend_sched_graph_compute_async(scheduler, graph);
    int64_t since_ns = now();
    size_t nodes = self->nodes = real.ggml_graph_n_nodes(graph);
    self->stamps = reserve(&self->stamps_memory, nodes * sizeof *self->stamps);
    self->ticking = reserve(&self->ticking_memory, nodes * sizeof *self->ticking);
    self->tick_ns = reserve(&self->ticks_memory, (nodes + 1) * sizeof *self->tick_ns);
    self->graphs++;
    if (!(nodes && self->stamps && self->ticking && self->tick_ns)) {
        self->is_broken = true;
        return real.ggml_backend_sched_graph_compute_async(scheduler, graph);
    }
    memset(self->stamps, 0, nodes * sizeof *self->stamps);
    self->graph = graph, self->next_node = 0;
    self->has_flags |= real.ggml_graph_node(graph, nodes - 1)->flags & COMPUTE_FLAG;
    self->overhead_ns += now() - since_ns;
    int status = real.ggml_backend_sched_graph_compute_async(scheduler, graph);
    since_ns = now();
    if (status || !emit_graph(self, scheduler)) self->is_broken = true;
    else if (!self->is_broken && !self->is_on_device && self->next_node != self->nodes)
        break_detail(self, UNSEEN_GRAPH);
    self->graph = NULL;
    self->overhead_ns += now() - since_ns;
    return status;
}

static bool begin_detail(struct detail *self) {
    if (tensors == UNCHECKED) {
        void *arena = open_arena();
        tensors = arena && has_usual_tensor(arena) ? USABLE : UNUSABLE;
        if (arena) real.ggml_free(arena);
    }
    if (tensors == UNUSABLE) {
        ring->problems |= ODD_TENSOR;
        return false;
    }
    self->is_broken = false, self->graphs = self->overhead_ns = 0, self->graph = self->split = NULL;
    detail = self, open_details++;
    return true;
}

/* Whether every op was timed. */
static bool end_detail(struct detail *self, int32_t status) {
    detail = NULL, open_details--;
    if (!self->graphs && !status) break_detail(self, UNSEEN_GRAPH);
    return !(self->is_broken || self->is_on_device);
}

static void free_detail(struct detail *self) {
    if (detail == self) detail = NULL; /* an exception went through its last step */
    free(self->stamps_memory.data), free(self->ticking_memory.data);
    free(self->ticks_memory.data), free(self->event_memory.data);
}
