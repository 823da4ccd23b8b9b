/* Timer, which names a site and its cost; and Call, one entry of a timer. */

enum { MAX_CALLS = 4096 };
static PyTypeObject CallType, TimerType;

#define COST(name, get, set, which) {name, (getter)get, (setter)set, NULL, (void *)which}
#define ALL_COSTS(get, set)                                                              \
    COST("flops", get, set, 0), COST("bytes", get, set, 1), COST("elements", get, set, 2), \
    COST("bytes_in", get, set, 3), COST("bytes_out", get, set, 4)

static int parse_cost(PyObject *value, int which, int64_t *cost) {
    int64_t amount = UNKNOWN;
    if (value == Py_None) { *cost = UNKNOWN; return 0; }
    PyNumberMethods *number = PyBool_Check(value) ? NULL : Py_TYPE(value)->tp_as_number;
    if (number && number->nb_index) {
        int overflow;
        amount = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (amount == -1 && PyErr_Occurred()) return -1;
    } else if (number && number->nb_float) {
        double real = PyFloat_AsDouble(value);
        if (real == -1 && PyErr_Occurred()) return -1;
        if (real >= 0 && real < 0x1p63) amount = (int64_t)nearbyint(real);
    } else {
        PyErr_Format(PyExc_TypeError, "%s must be a number, not %s", SUM_NAMES[which],
                     Py_TYPE(value)->tp_name);
        return -1;
    }
    if (amount < 0) {
        PyErr_Format(PyExc_ValueError, "%s must be at least 0 and under 2**63, not %R",
                     SUM_NAMES[which], value);
        return -1;
    }
    *cost = amount;
    return 0;
}

/* ---- Call ---- */

static struct spares spare_calls;

static Call *new_call(Timer *timer) {
    Call *call = new_object(&CallType, &spare_calls);
    if (!call) return NULL;
    /* Field by field, since a memset of this size becomes a string instruction that is slow to start. */
    call->timer = (Timer *)Py_NewRef(timer);
    call->step = NULL, call->series = call->note = NULL;
    call->start_ns = call->end_ns = call->nested_ns = call->nested_pauses_ns = 0;
    call->automatic = call->wraps_automatic = call->ended = 0;
    memcpy(call->cost, timer->cost, sizeof call->cost);
    call->weight = call->position = call->parent = -1;
    call->collected_ns = state.collected_ns;
    return call;
}

static void Call_dealloc(Call *self) {
    Py_DECREF(self->timer);
    Py_XDECREF(self->step);
    Py_XDECREF(self->series);
    Py_XDECREF(self->note);
    free_object(self, &spare_calls);
}

static inline bool takes_calls(PyObject *step) {
    /* A step's class is two below StepBuffer, and this finds it sooner than a search would. */
    for (PyTypeObject *type = Py_TYPE(step); type; type = type->tp_base)
        if (type == &StepBufferType) return ((StepBuffer *)step)->table && !((StepBuffer *)step)->is_sealed;
    return false;
}

/* Pushes a call. The caller reads the clock afterwards, so that this work is not timed. */
static Call *push(Lane *lane, Timer *timer) {
    PyObject *found;
    if (lane->depth == lane->capacity && lane->depth < MAX_DEPTH && grow(lane) < 0) return NULL;
    if (PyContextVar_Get(state.current_step, Py_None, &found) < 0) return NULL;
    StepBuffer *step = takes_calls(found) ? (StepBuffer *)found : NULL;
    if (!step) Py_DECREF(found);
    if (!step && lane->plain && !lane->plain->is_sealed) step = (StepBuffer *)Py_NewRef(lane->plain);
    if (step && !step->calls) {
        PyObject *calls = PyList_New(0); /* which may let another thread make one first */
        if (!calls) { Py_DECREF(step); return NULL; }
        if (step->calls) Py_DECREF(calls);
        else step->calls = calls;
    }
    Call *call = new_call(timer), *top = lane->depth ? lane->stack[lane->depth - 1] : NULL;
    if (!call) { Py_XDECREF(step); return NULL; }
    if (top) call->weight = top->weight;
    if ((call->step = step)) {
        if (top && top->step == step) call->parent = top->position;
        else if (step->calls_weight >= 0) call->weight = step->calls_weight;
        if (PyList_GET_SIZE(step->calls) >= MAX_CALLS) step->omitted++;
        else if (PyList_Append(step->calls, (PyObject *)call) < 0) { Py_DECREF(call); return NULL; }
        else call->position = (int)PyList_GET_SIZE(step->calls) - 1;
    }
    /* Calls that were never left must not block the lane, so the oldest makes room. */
    Call *evicted = lane->depth == MAX_DEPTH ? lane->stack[0] : NULL;
    if (evicted) memmove(lane->stack, lane->stack + 1, --lane->depth * sizeof(Call *));
    lane->stack[lane->depth++] = (Call *)Py_NewRef(call);
    if (evicted) abandon(evicted);
    return call;
}

static int count_call(Call *call) {
    StepBuffer *step = call->step;
    Timer *timer = call->timer;
    PyObject *found = PyDict_GetItemWithError(step ? step->table : state.no_step_table, timer->site);
    if (found) Py_INCREF(found);
    else if (PyErr_Occurred()) return -1;
    else if (!(found = PyObject_CallFunctionObjArgs(
                   state.resolve, step ? step->scope : state.no_step_scope, timer->site, NULL))) return -1;
    call->series = found;
    if (Py_TYPE(found)->tp_base != &SeriesType && !PyObject_TypeCheck(found, &SeriesType)) {
        PyErr_SetString(PyExc_TypeError, "a site must resolve to a Series");
        return -1;
    }
    Series *series = (Series *)found;
    if (call->weight >= 0 && (call->automatic || call->wraps_automatic)) series->sampled = 1;
    uint64_t weight = call->weight >= 0 && series->sampled ? call->weight : 1;
    if (!weight) return 0;
    int64_t ns = call->end_ns - call->start_ns - call->nested_ns;
    if (ns < 0) ns = 0;
    if (!step || step->is_sealed) {
        add_call(&series->sums, series->peaks, call->cost, ns, weight);
        return 0;
    }
    bool is_brick = timer->kind == HOST_BRICK || timer->kind == DEVICE_BRICK;
    struct sums *sums = cell_sums(step, series, weight, is_brick);
    if (sums) add_call(sums, series->peaks, call->cost, ns, 1);
    return sums ? 0 : -1;
}

/* Pops and counts the newest open call that is `wanted` or was made by that timer.
 * Returns it, or None if there is none. `probe_ns` is when a probe began its own work, or -1. */
static PyObject *pop(Lane *lane, void *wanted, int64_t end_ns, int64_t probe_ns) {
    int at = lane->depth - 1;
    while (at >= 0 && lane->stack[at] != wanted && lane->stack[at]->timer != wanted) at--;
    if (at < 0)
        return state.enabled ? PyObject_CallFunction(state.drop, "ss", "call", "unmatched_exit")
                       : Py_NewRef(Py_None);
    Call *call = lane->stack[at];
    if (at < --lane->depth)
        memmove(lane->stack + at, lane->stack + at + 1, (lane->depth - at) * sizeof(Call *));
    Call *holder = call->timer->kind <= THUNK ? nearest(lane, at, call->timer->kind) : NULL;
    Py_XINCREF(holder);
    call->end_ns = end_ns;
    call->ended = 1;
    int64_t paused_ns = state.collected_ns - call->collected_ns; /* which belongs to no op */
    if (call->automatic) call->nested_ns += paused_ns - call->nested_pauses_ns;
    if (holder) holder->nested_pauses_ns += paused_ns;
    int status = call->automatic && !call->weight ? 0 : count_call(call);
    int64_t spent_ns = end_ns - call->start_ns;
    if (probe_ns >= 0) {
        int64_t whole_ns = now() - probe_ns;
        if (call->step) call->step->overhead_ns += whole_ns - spent_ns;
        spent_ns = whole_ns;
    }
    if (holder) holder->nested_ns += spent_ns, holder->wraps_automatic |= call->automatic;
    Py_XDECREF(holder);
    Py_CLEAR(call->step);
    if (status < 0) Py_CLEAR(call);
    return (PyObject *)call;
}

static PyObject *leave(PyObject *wanted, PyObject *UNUSED(ignored)) {
    int64_t end_ns = now();
    Lane *lane = get_lane();
    if (!lane) return NULL;
    PyObject *call = pop(lane, wanted, end_ns, -1);
    Py_DECREF(lane);
    return call;
}

static PyObject *Call_get_cost(Call *self, void *which) {
    return from_optional(self->cost[(intptr_t)which]);
}

static int Call_set_cost(Call *self, PyObject *value, void *which) {
    if (self->ended) {
        PyErr_Format(PyExc_ValueError, "%s must be set before the timer ends",
                     SUM_NAMES[(intptr_t)which]);
        return -1;
    }
    return parse_cost(value ? value : Py_None, (int)(intptr_t)which, &self->cost[(intptr_t)which]);
}

static PyObject *Call_count_as(Call *self, PyObject *timer) {
    if (timer == Py_None) self->weight = 0;
    else if (!PyObject_TypeCheck(timer, &TimerType)) return PyErr_Format(PyExc_TypeError, "_count_as takes a Timer or None");
    else Py_SETREF(self->timer, (Timer *)Py_NewRef(timer));
    Py_RETURN_NONE;
}

/* ---- Timer ---- */

static PyObject *Timer_new(PyTypeObject *type, PyObject *args, PyObject *UNUSED(kwargs)) {
    if (PyTuple_GET_SIZE(args) != 3 + COSTS)
        return PyErr_Format(PyExc_TypeError, "Timer takes a site, a kind, an origin and 5 costs");
    long kind = PyLong_AsLong(PyTuple_GET_ITEM(args, 1));
    if (kind == -1 && PyErr_Occurred()) return NULL;
    Timer *self = (Timer *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->site = Py_NewRef(PyTuple_GET_ITEM(args, 0));
    self->kind = (int)kind;
    self->origin = Py_NewRef(PyTuple_GET_ITEM(args, 2));
    for (int which = 0; self && which < COSTS; which++)
        if (parse_cost(PyTuple_GET_ITEM(args, 3 + which), which, &self->cost[which]) < 0)
            Py_CLEAR(self);
    return (PyObject *)self;
}

static void Timer_dealloc(Timer *self) {
    Py_XDECREF(self->site);
    Py_XDECREF(self->origin);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Timer_enter(Timer *self, PyObject *UNUSED(ignored)) {
    if (!state.enabled) return (PyObject *)new_call(self);
    Lane *lane = get_lane();
    if (!lane) return NULL;
    Call *call = push(lane, self);
    Py_DECREF(lane);
    state.user_calls++;
    if (call) call->start_ns = now();
    return (PyObject *)call;
}

static PyObject *Timer_exit(PyObject *self, PyObject *const *UNUSED(args),
                            Py_ssize_t UNUSED(count)) {
    PyObject *call = leave(self, NULL);
    if (!call) return NULL;
    Py_DECREF(call);
    Py_RETURN_NONE;
}

static PyObject *Timer_begin(Timer *self, PyObject *value) {
    long long weight = PyLong_AsLongLong(value);
    if (weight == -1 && PyErr_Occurred()) return NULL;
    Call *call = (Call *)Timer_enter(self, NULL);
    if (call) call->weight = weight, call->automatic = 1;
    return (PyObject *)call;
}

static PyObject *Timer_add(Timer *self, PyObject *value) {
    long long ns = PyLong_AsLongLong(value);
    if (ns == -1 && PyErr_Occurred()) return NULL;
    if (!state.enabled) Py_RETURN_NONE;
    Lane *lane = get_lane();
    Call *call = lane ? push(lane, self) : NULL;
    PyObject *ended = NULL;
    if (call) {
        int64_t end_ns = now();
        call->start_ns = end_ns - ns;
        state.user_calls++;
        ended = pop(lane, call, end_ns, -1);
    }
    Py_XDECREF(call);
    Py_XDECREF(lane);
    return ended;
}

static PyObject *Timer_add_timed(Timer *self, PyObject *args) {
    long long weight, start_ns, ns;
    if (!PyArg_ParseTuple(args, "LLL", &weight, &start_ns, &ns)) return NULL;
    if (!state.enabled) Py_RETURN_NONE;
    Lane *lane = get_lane();
    Call *call = lane ? push(lane, self) : NULL;
    PyObject *ended = NULL;
    if (call) {
        call->start_ns = start_ns, call->weight = weight, call->automatic = 1;
        ended = pop(lane, call, start_ns + ns, -1);
    }
    Py_XDECREF(call);
    Py_XDECREF(lane);
    return ended;
}

static PyObject *Timer_get_cost(Timer *self, void *which) {
    return from_optional(self->cost[(intptr_t)which]);
}

static PyTypeObject CallType = {
    TYPE(Call, 0), .tp_dealloc = (destructor)Call_dealloc,
    .tp_methods = (PyMethodDef[]){METHOD("end", leave, METH_NOARGS), METHOD("_count_as", Call_count_as, METH_O), {0}},
    .tp_getset = (PyGetSetDef[]){ALL_COSTS(Call_get_cost, Call_set_cost), {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER(Call, timer, T_OBJECT, READONLY), MEMBER(Call, series, T_OBJECT, READONLY),
        MEMBER(Call, note, T_OBJECT, 0), MEMBER(Call, start_ns, T_LONGLONG, READONLY),
        MEMBER(Call, end_ns, T_LONGLONG, READONLY), MEMBER(Call, nested_ns, T_LONGLONG, 0),
        MEMBER(Call, weight, T_LONGLONG, READONLY), MEMBER(Call, parent, T_INT, READONLY),
        MEMBER(Call, ended, T_BOOL, READONLY), {0}}};
static PyTypeObject TimerType = {
    TYPE(Timer, Py_TPFLAGS_BASETYPE), .tp_new = Timer_new, .tp_dealloc = (destructor)Timer_dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("__enter__", Timer_enter, METH_NOARGS), METHOD("__exit__", Timer_exit, METH_FASTCALL),
        METHOD("_leave", leave, METH_NOARGS), METHOD("_begin", Timer_begin, METH_O),
        METHOD("_add", Timer_add, METH_O), METHOD("_add_timed", Timer_add_timed, METH_VARARGS), {0}},
    .tp_getset = (PyGetSetDef[]){ALL_COSTS(Timer_get_cost, NULL), {0}},
    .tp_members = (PyMemberDef[]){MEMBER(Timer, site, T_OBJECT, READONLY),
                                  MEMBER(Timer, kind, T_INT, READONLY),
                                  MEMBER(Timer, origin, T_OBJECT, READONLY), {0}}};
