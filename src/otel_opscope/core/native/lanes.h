/* Lane: the open calls and the last finished step of one thread or task. */

enum { MAX_DEPTH = 1024 };

typedef struct {
    PyObject_HEAD
    PyObject *site, *origin;
    int kind;
    int64_t cost[COSTS];
} Timer;

typedef struct {
    PyObject_HEAD
    Timer *timer;
    StepBuffer *step;
    PyObject *series, *note;
    long long start_ns, end_ns, nested_ns, weight;
    long long collected_ns, nested_pauses_ns; /* the collector's total as it began; its pauses in inner calls */
    int64_t cost[COSTS];
    int position, parent;
    char automatic, wraps_automatic, ended;
} Call;

typedef struct {
    PyObject_HEAD
    PyObject *owner; /* a weak reference to the context that made it */
    PyObject *finished;
    StepBuffer *plain; /* its latest plain step, which is in no context variable */
    int depth, capacity;
    Call **stack;
} Lane;

static PyTypeObject LaneType;

/* An open call and its step hold each other, and the garbage collector cannot see calls. */
static void abandon(Call *call) {
    Py_CLEAR(call->step);
    Py_DECREF(call);
}

/* A step keeps its trace context, which may lead back to the task that holds this lane. */
static int Lane_traverse(Lane *self, visitproc visit, void *arg) {
    Py_VISIT(self->finished);
    Py_VISIT(self->plain);
    return 0;
}

static void hold_plain(Lane *lane, StepBuffer *step) {
    if (lane->plain) lane->plain->lane = NULL;
    if (step) step->lane = lane;
    Py_XSETREF(lane->plain, (StepBuffer *)Py_XNewRef(step));
}

static void Lane_dealloc(Lane *self) {
    PyObject_GC_UnTrack(self);
    while (self->depth) abandon(self->stack[--self->depth]);
    PyMem_Free(self->stack);
    Py_XDECREF(self->owner);
    Py_XDECREF(self->finished);
    hold_plain(self, NULL);
    PyObject_GC_Del(self);
}

static int owns(Lane *lane) {
    return ((PyWeakReference *)lane->owner)->wr_object == PyThreadState_Get()->context;
}

static void note_inherited_step(void);

/* A server makes a context for each request, and often all that we see of it is one plain step.
 * It borrows one of these, which spares making a lane and a step and setting a variable. */
static Lane *lent_lanes[8];

static Lane **find_lent_lane(void) {
    for (size_t at = 0; at < Py_ARRAY_LENGTH(lent_lanes); at++)
        if (lent_lanes[at] && owns(lent_lanes[at])) return &lent_lanes[at];
    return NULL;
}

/* A context that comes back keeps the lane that it borrowed. */
static Lane *new_lane(void) {
    note_inherited_step();
    /* A finalizer that used a timer here would find the lane half made. */
    int was_collecting = PyGC_Disable();
    Lane **lent = find_lent_lane(), *lane = lent ? *lent : (Lane *)PyType_GenericAlloc(&LaneType, 0);
    if (lent) *lent = NULL;
    PyObject *token = lane ? PyContextVar_Set(state.current_lane, (PyObject *)lane) : NULL;
    if (token && !lent && !(lane->owner = PyWeakref_NewRef(PyThreadState_Get()->context, NULL)))
        PyContextVar_Reset(state.current_lane, token);
    if (was_collecting) PyGC_Enable();
    Py_XDECREF(token);
    if (lane && !(token && lane->owner)) Py_CLEAR(lane);
    return lane;
}

static inline bool is_free(Lane *lent) {
    return !lent || (((PyWeakReference *)lent->owner)->wr_object == Py_None && Py_REFCNT(lent) == 1 &&
                     (!lent->plain || lent->plain->is_sealed));
}

/* A lent lane outlives its borrower, so its step must hold neither a request nor the host's trace. */
static inline bool is_in_request_or_trace(void) {
    PyObject *request = NULL, *trace = NULL;
    PyContextVar_Get(state.current_request, NULL, &request);
    if (state.trace_variable) PyContextVar_Get(state.trace_variable, NULL, &trace);
    bool is_in = request != Py_None || (trace && !(PyDict_Check(trace) && !PyDict_GET_SIZE(trace)));
    Py_XDECREF(request);
    Py_XDECREF(trace);
    return is_in;
}

HOT static Lane *borrow_lane(void) {
    PyObject *context = PyThreadState_Get()->context;
    Lane **place = lent_lanes, **end = lent_lanes + Py_ARRAY_LENGTH(lent_lanes);
    while (place < end && !is_free(*place)) place++;
    if (place == end || !context || find_lent_lane() || is_in_request_or_trace()) return new_lane();
    int was_collecting = PyGC_Disable();
    PyObject *owner = PyWeakref_NewRef(context, NULL);
    if (owner && !*place) *place = (Lane *)PyType_GenericAlloc(&LaneType, 0);
    Lane *lane = owner ? (Lane *)Py_XNewRef(*place) : NULL;
    if (lane) Py_XSETREF(lane->owner, Py_NewRef(owner));
    if (was_collecting) PyGC_Enable();
    if (lane) Py_CLEAR(lane->finished);
    note_inherited_step();
    Py_XDECREF(owner);
    return lane;
}

/* A new task copies its parent's variables, so a lane made in another context is not ours. */
static inline Lane *own_lane_or(Lane *(*make)(void)) {
    Lane *lane;
    if (PyContextVar_Get(state.current_lane, NULL, (PyObject **)&lane) < 0) return NULL;
    if (lane && owns(lane)) return lane;
    Py_XDECREF(lane);
    return make();
}

HOT static Lane *get_lane(void) {
    return own_lane_or(new_lane);
}

static int grow(Lane *lane) {
    int capacity = lane->capacity ? 2 * lane->capacity : 16;
    Call **stack = PyMem_Realloc(lane->stack, capacity * sizeof(Call *));
    if (!stack) { PyErr_NoMemory(); return -1; }
    lane->stack = stack;
    lane->capacity = capacity;
    return 0;
}

static Call *nearest(Lane *lane, int below, int kind) {
    while (below-- > 0)
        if (lane->stack[below]->timer->kind == kind) return lane->stack[below];
    return NULL;
}

static PyObject *module_innermost(PyObject *UNUSED(module), PyObject *value) {
    long kind = PyLong_AsLong(value);
    Lane *lane = kind == -1 && PyErr_Occurred() ? NULL : get_lane();
    if (!lane) return NULL;
    PyObject *call = (PyObject *)nearest(lane, lane->depth, (int)kind);
    call = Py_NewRef(call ? call : Py_None);
    Py_DECREF(lane);
    return call;
}

static PyObject *module_swap_finished(PyObject *UNUSED(module), PyObject *step) {
    Lane *lane = get_lane();
    if (!lane) return NULL;
    PyObject *earlier = lane->finished ? lane->finished : Py_NewRef(Py_None);
    lane->finished = Py_NewRef(step);
    if (earlier == (PyObject *)lane->plain) hold_plain(lane, NULL);
    Py_DECREF(lane);
    return earlier;
}

static PyTypeObject LaneType = {
    TYPE(Lane, Py_TPFLAGS_HAVE_GC), .tp_traverse = (traverseproc)Lane_traverse,
    .tp_dealloc = (destructor)Lane_dealloc};
