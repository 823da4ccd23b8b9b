/* Begins, ends and counts steps. Each takes one from its scope's countdown, and the one that ends the
 * countdown is *due* for Python's attention. Any other is *plain*, unless it is slow, failed or
 * watched, and no Python runs for it. */

typedef struct { PyObject_HEAD struct activity of; } Activity;

typedef struct {
    PyObject_HEAD
    struct request of;
    Activity *activity;
    char ended, counts_own_tokens, is_automatic;
} RequestClock;

typedef struct Step Step;

typedef struct {
    Series series;
    Activity *activity;
    PyObject *table;
    Step *newest; /* of its open steps, which are a list that holds no references */
    long long countdown, slow_ns, usual_ns, patience_ns;
    long long passed, unseen_steps, unseen_ns, excess_ns;
    int64_t latest_ns, latest_sequences, latest_context;
    enum step_kind kind;
    char is_live, spans_contexts;
} Scope;

typedef struct {
    PyObject_HEAD
    Scope *scope;
    PyTypeObject *step_type;
    PyObject *find_scope, *model, *kind;
} StepCounter;

struct Step {
    StepBuffer buffer;
    StepCounter *counter;
    PyObject *outer, *requests, *trace, *owner, *dict, *weak_references;
    Step *newer, *older;
    int64_t weight, start_ns, wall_ns, implied_input, implied_output;
    struct counts counts;
    struct step_cost cost;
    char is_open, ended, is_due, is_watched, is_counted_elsewhere;
};

static PyTypeObject ActivityType, RequestClockType, ScopeType, StepType;
#define SCOPE(step) ((Scope *)(step)->buffer.scope)
#define REQUEST(step, at) ((RequestClock *)PyTuple_GET_ITEM((step)->requests, at))

/* ---- Activity and RequestClock ---- */

static PyObject *Activity_change(Activity *self, PyObject *args) {
    long long now_ns, requests = 0;
    if (!PyArg_ParseTuple(args, "L|L", &now_ns, &requests)) return NULL;
    change_activity(&self->of, now_ns, requests, 0);
    Py_RETURN_NONE;
}

static PyObject *Activity_read(Activity *self, PyObject *clear) {
    change_activity(&self->of, now(), 0, 0);
    int64_t ns = self->of.between_steps_ns;
    if (clear == Py_True) self->of.between_steps_ns = 0;
    return PyLong_FromLongLong(ns);
}

#define OF(type, name) MEMBER_AT(type, #name, of.name, T_LONGLONG, READONLY)
static PyTypeObject ActivityType = {
    TYPE(Activity, Py_TPFLAGS_BASETYPE), .tp_new = PyType_GenericNew,
    .tp_methods = (PyMethodDef[]){METHOD("change", Activity_change, METH_VARARGS),
                                  METHOD("read", Activity_read, METH_O), {0}},
    .tp_members = (PyMemberDef[]){OF(Activity, requests), OF(Activity, waiting),
                                  OF(Activity, open_steps), {0}}};

static PyObject *RequestClock_new(PyTypeObject *type, PyObject *UNUSED(args), PyObject *UNUSED(kw)) {
    RequestClock *self = (RequestClock *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->of = (struct request){UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN, 0, 0, 0, 0, false};
    self->ended = true; /* until it is opened */
    return (PyObject *)self;
}

static void RequestClock_dealloc(RequestClock *self) {
    if (self->is_automatic && !self->ended && self->activity) {
        serve_request(&self->of, &self->activity->of, 0);
        change_activity(&self->activity->of, self->activity->of.as_of_ns, -1, 0);
    }
    Py_XDECREF(self->activity);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *RequestClock_open(RequestClock *self, PyObject *args) {
    PyObject *activity;
    long long now_ns;
    int is_waiting;
    if (!PyArg_ParseTuple(args, "O!Lp", &ActivityType, &activity, &now_ns, &is_waiting)) return NULL;
    if (self->activity) return PyErr_Format(PyExc_RuntimeError, "a request is opened only once");
    self->activity = (Activity *)Py_NewRef(activity);
    change_activity(&self->activity->of, now_ns, 1, 0);
    self->activity->of.waiting += self->of.is_waiting = is_waiting;
    self->ended = false;
    Py_RETURN_NONE;
}

static PyObject *RequestClock_serve(RequestClock *self, PyObject *value) {
    int64_t now_ns = PyLong_AsLongLong(value);
    if (now_ns == -1 && PyErr_Occurred()) return NULL;
    if (self->activity) serve_request(&self->of, &self->activity->of, now_ns);
    Py_RETURN_NONE;
}

static PyObject *RequestClock_close(RequestClock *self, PyObject *value) {
    int64_t now_ns = PyLong_AsLongLong(value);
    if (now_ns == -1 && PyErr_Occurred()) return NULL;
    if (self->ended || !self->activity) Py_RETURN_FALSE;
    self->ended = true;
    if (self->of.is_waiting) serve_request(&self->of, &self->activity->of, now_ns);
    change_activity(&self->activity->of, now_ns, -1, 0);
    Py_RETURN_TRUE;
}

static PyObject *RequestClock_count(RequestClock *self, PyObject *const *args, Py_ssize_t count) {
    int64_t given[4];
    if (count != 4) return PyErr_Format(PyExc_TypeError, "count_tokens takes 4 arguments");
    for (int at = 0; at < 4; at++)
        if (to_optional(args[at], &given[at]) < 0) return NULL;
    add_request_tokens(&self->of, given[0], given[1], given[2], given[3]);
    Py_RETURN_NONE;
}

static PyTypeObject RequestClockType = {
    TYPE(RequestClock, Py_TPFLAGS_BASETYPE), .tp_new = RequestClock_new,
    .tp_dealloc = (destructor)RequestClock_dealloc,
    .tp_methods = (PyMethodDef[]){METHOD("open", RequestClock_open, METH_VARARGS),
                                  METHOD("serve", RequestClock_serve, METH_O),
                                  METHOD("close", RequestClock_close, METH_O),
                                  METHOD("count_tokens", RequestClock_count, METH_FASTCALL), {0}},
    .tp_getset = (PyGetSetDef[]){OPTIONAL(RequestClock, "served_ns", of.served_ns),
                                 OPTIONAL(RequestClock, "first_token_ns", of.first_token_ns),
                                 OPTIONAL(RequestClock, "last_end_ns", of.last_end_ns),
                                 OPTIONAL(RequestClock, "input_tokens", of.input_tokens),
                                 OPTIONAL(RequestClock, "output_tokens", of.output_tokens), {0}},
    .tp_members = (PyMemberDef[]){
        OF(RequestClock, held_in_prefill_ns), OF(RequestClock, held_in_decode_ns),
        MEMBER_AT(RequestClock, "tokens_a_sequence", of.tokens_a_sequence, T_DOUBLE, 0),
        MEMBER(RequestClock, ended, T_BOOL, 0), MEMBER(RequestClock, counts_own_tokens, T_BOOL, 0),
        MEMBER(RequestClock, is_automatic, T_BOOL, 0), {0}}};

/* ---- Scope: the sums of one model and kind of step ---- */

static int Scope_init(Scope *self, PyObject *args, PyObject *UNUSED(kwargs)) {
    PyObject *kind, *activity;
    if (!PyArg_ParseTuple(args, "UO!", &kind, &ActivityType, &activity)) return -1;
    if (self->table) return PyErr_Format(PyExc_RuntimeError, "a scope is made only once"), -1;
    if (!(self->table = PyDict_New())) return -1;
    self->activity = (Activity *)Py_NewRef(activity);
    self->kind = !PyUnicode_CompareWithASCIIString(kind, "prefill") ? PREFILL
                 : !PyUnicode_CompareWithASCIIString(kind, "decode") ? DECODE
                 : !PyUnicode_CompareWithASCIIString(kind, "mixed")  ? MIXED : OTHER_KIND;
    self->latest_ns = self->latest_sequences = self->latest_context = UNKNOWN;
    self->is_live = true, self->patience_ns = INT64_MAX;
    return 0;
}

static void Scope_dealloc(Scope *self) {
    Py_XDECREF(self->activity);
    Py_XDECREF(self->table);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Scope_oldest_start(Scope *self, PyObject *UNUSED(ignored)) {
    int64_t oldest = UNKNOWN;
    for (Step *step = self->newest; step; step = step->older)
        if (oldest == UNKNOWN || step->start_ns < oldest) oldest = step->start_ns;
    return from_optional(oldest);
}

static PyObject *Scope_retire(Scope *self, PyObject *UNUSED(ignored)) {
    if (!self->newest && !self->series.sums.of[COUNT]) self->is_live = false;
    return PyBool_FromLong(!self->is_live);
}

static PyObject *Scope_take_unseen(Scope *self, PyObject *UNUSED(ignored)) {
    long long passed = self->passed, steps = self->unseen_steps, ns = self->unseen_ns;
    self->passed = self->unseen_steps = self->unseen_ns = self->excess_ns = 0;
    return Py_BuildValue("LLL", passed, steps, ns);
}

static PyTypeObject ScopeType = {
    TYPE(Scope, Py_TPFLAGS_BASETYPE), .tp_base = &SeriesType, .tp_init = (initproc)Scope_init,
    .tp_dealloc = (destructor)Scope_dealloc,
    .tp_methods = (PyMethodDef[]){METHOD("oldest_start_ns", Scope_oldest_start, METH_NOARGS),
                                  METHOD("retire", Scope_retire, METH_NOARGS),
                                  METHOD("take_unseen", Scope_take_unseen, METH_NOARGS), {0}},
    .tp_getset = (PyGetSetDef[]){OPTIONAL(Scope, "latest_ns", latest_ns),
                                 OPTIONAL(Scope, "latest_sequences", latest_sequences),
                                 OPTIONAL(Scope, "latest_context", latest_context), {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER(Scope, activity, T_OBJECT, READONLY), MEMBER(Scope, table, T_OBJECT, READONLY),
        MEMBER(Scope, countdown, T_LONGLONG, 0), MEMBER(Scope, slow_ns, T_LONGLONG, 0),
        MEMBER(Scope, usual_ns, T_LONGLONG, 0), MEMBER(Scope, patience_ns, T_LONGLONG, 0),
        MEMBER(Scope, is_live, T_BOOL, 0), {0}}};

/* ---- Step ---- */

static inline bool is_step(PyObject *found) {
    return Py_TYPE(found)->tp_base == &StepType || PyObject_TypeCheck(found, &StepType);
}

/* Sets `*step` to a new reference, or to NULL where none is open. */
HOT static int get_open_step(Lane *lane, Step **step) {
    PyObject *found;
    if (PyContextVar_Get(state.current_step, Py_None, &found) < 0) return -1;
    *step = found != Py_None && is_step(found) && !((Step *)found)->ended ? (Step *)found : NULL;
    if (!*step) Py_DECREF(found);
    if (!*step && lane->plain && !((Step *)lane->plain)->ended) *step = (Step *)Py_NewRef(lane->plain);
    return 0;
}

/* A new context that finds a step open shows that steps of its kind must be in the variable. */
static void note_inherited_step(void) {
    PyObject *found;
    if (PyContextVar_Get(state.current_step, Py_None, &found) < 0) { PyErr_Clear(); return; }
    for (PyObject *each = found; each && is_step(each); each = ((Step *)each)->outer)
        if (((Step *)each)->is_open) SCOPE((Step *)each)->spans_contexts = true;
    Py_DECREF(found);
}

HOT static PyObject *module_open_step(PyObject *UNUSED(module), PyObject *UNUSED(ignored)) {
    Step *step;
    Lane *lane = get_lane();
    int status = lane ? get_open_step(lane, &step) : -1;
    Py_XDECREF(lane);
    return status < 0 ? NULL : step ? (PyObject *)step : Py_NewRef(Py_None);
}

static inline void forget_counts(Step *step) {
    step->weight = step->wall_ns = step->implied_input = step->implied_output = UNKNOWN;
    for (size_t at = 0; at < sizeof step->counts / sizeof(int64_t); at++)
        ((int64_t *)&step->counts)[at] = UNKNOWN;
    step->cost = (struct step_cost){0};
}

static PyObject *Step_new(PyTypeObject *type, PyObject *UNUSED(args), PyObject *UNUSED(kwargs)) {
    Step *step = (Step *)type->tp_alloc(type, 0);
    if (!step) return NULL;
    forget_counts(step);
    step->buffer.calls_weight = -1;
    step->ended = true; /* until it is opened */
    if (!(step->requests = PyTuple_New(0))) Py_CLEAR(step);
    return (PyObject *)step;
}

static int Step_init(PyObject *UNUSED(self), PyObject *UNUSED(args), PyObject *UNUSED(kwargs)) {
    return 0;
}

/* A request may be of another model than its step, and both are then busy. */
HOT static void change_open_steps(Step *step, int64_t now_ns, int change) {
    Activity *own = SCOPE(step)->activity;
    change_activity(&own->of, now_ns, 0, change);
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(step->requests); at++) {
        Activity *other = REQUEST(step, at)->activity;
        if (other && other != own) change_activity(&other->of, now_ns, 0, change);
    }
}

HOT static void leave_open_steps(Step *step, int64_t now_ns) {
    *(step->newer ? &step->newer->older : &SCOPE(step)->newest) = step->older;
    if (step->older) step->older->newer = step->newer;
    step->is_open = false;
    change_open_steps(step, now_ns, -1);
}

static int Step_traverse(Step *self, visitproc visit, void *arg) {
    Py_VISIT(self->counter);
    Py_VISIT(self->outer);
    Py_VISIT(self->requests);
    Py_VISIT(self->trace);
    Py_VISIT(self->owner);
    Py_VISIT(self->dict);
    return 0;
}

static int Step_clear(Step *self) {
    Py_CLEAR(self->outer);
    Py_CLEAR(self->trace);
    Py_CLEAR(self->owner);
    Py_CLEAR(self->dict);
    return 0;
}

static void Step_dealloc(Step *self) {
    PyObject_GC_UnTrack(self);
    if (self->is_open) leave_open_steps(self, SCOPE(self)->activity->of.as_of_ns);
    if (self->weak_references) PyObject_ClearWeakRefs((PyObject *)self);
    Step_clear(self);
    Py_XDECREF(self->requests);
    Py_XDECREF(self->counter);
    StepBuffer_dealloc(&self->buffer);
}

/* Every sum moves here, with no allocation between, so a reader sees all of the step or none. */
HOT static void count_step(Step *step, int64_t end_ns) {
    Scope *scope = SCOPE(step);
    struct counts *counts = &step->counts;
    leave_open_steps(step, end_ns);
    step->ended = true, state.steps++;
    seal(&step->buffer);
    if (counts->input_tokens == UNKNOWN && counts->output_tokens == UNKNOWN)
        counts->input_tokens = step->implied_input, counts->output_tokens = step->implied_output;
    else
        step->implied_input = step->implied_output = UNKNOWN;
    if (step->wall_ns == UNKNOWN) step->wall_ns = end_ns > step->start_ns ? end_ns - step->start_ns : 0;
    int64_t own_ns = step->wall_ns - step->buffer.overhead_ns;
    if (!step->is_counted_elsewhere) {
        uint64_t weight = step->weight == UNKNOWN ? 1 : step->weight;
        add_step(&scope->series.sums, counts, step->wall_ns, own_ns > 0 ? own_ns : 0, weight);
        add_step_cost(&scope->series.sums, &step->cost, step->wall_ns, weight);
    }
    scope->latest_ns = own_ns;
    scope->latest_sequences = counts->sequences;
    scope->latest_context = counts->context_tokens;
    Py_ssize_t served = PyTuple_GET_SIZE(step->requests);
    if (!served) return;
    if (served == 1 && !REQUEST(step, 0)->counts_own_tokens &&
        (counts->input_tokens != UNKNOWN || counts->output_tokens != UNKNOWN))
        add_request_tokens(&REQUEST(step, 0)->of, plus(counts->input_tokens, 0),
                           plus(counts->output_tokens, 0), counts->sequences, end_ns);
    int64_t prompt_ns = add_prompt_time(&scope->activity->of, scope->kind, step->wall_ns);
    for (Py_ssize_t at = 0; at < served; at++)
        add_request_step(&REQUEST(step, at)->of, &scope->activity->of, step->start_ns,
                         step->wall_ns, prompt_ns, served == 1);
}

static PyObject *Step_count(Step *self, PyObject *value) {
    int64_t end_ns = PyLong_AsLongLong(value);
    if (end_ns == -1 && PyErr_Occurred()) return NULL;
    if (self->ended || !self->is_open) Py_RETURN_FALSE;
    count_step(self, end_ns);
    Py_RETURN_TRUE;
}

/* If this is the current step, the one around it becomes that. */
static int step_out(Step *step) {
    PyObject *current, *token = NULL;
    if (PyContextVar_Get(state.current_step, Py_None, &current) < 0) return -1;
    bool is_current = current == (PyObject *)step;
    if (is_current) token = PyContextVar_Set(state.current_step, step->outer ? step->outer : Py_None);
    Py_DECREF(current);
    Py_XDECREF(token);
    return is_current && !token ? -1 : 0;
}

static PyObject *Step_set_aside(Step *self, PyObject *UNUSED(ignored)) {
    return step_out(self) < 0 ? NULL : Py_NewRef(Py_None);
}

#define COUNT_NAMED(name) {#name, offsetof(Step, counts.name)}
static const struct { const char *name; size_t offset; } END_ARGUMENTS[] = {
    COUNT_NAMED(sequences), COUNT_NAMED(context_tokens), COUNT_NAMED(input_tokens),
    COUNT_NAMED(output_tokens), COUNT_NAMED(cached_tokens), COUNT_NAMED(padding_tokens),
    COUNT_NAMED(accepted_drafts), COUNT_NAMED(rejected_drafts),
    {"wall_ns", offsetof(Step, wall_ns)}};

HOT static int set_count(Step *step, size_t offset, PyObject *value) {
    if (value == Py_None) return 0;
    int64_t count = PyLong_AsLongLong(value);
    if (count >= 0) *(int64_t *)((char *)step + offset) = count;
    else if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a count must be at least 0");
    return count < 0 ? -1 : 0;
}

HOT static int set_counts(Step *step, PyObject *const *args, Py_ssize_t count, PyObject *names,
                      PyObject **error) {
    if (count > 4) return PyErr_Format(PyExc_TypeError, "end takes 4 counts by position"), -1;
    /* The first four, in the order of `struct counts`. */
    for (Py_ssize_t at = 0; at < count; at++)
        if (set_count(step, offsetof(Step, counts) + at * sizeof(int64_t), args[at]) < 0) return -1;
    for (Py_ssize_t at = 0; names && at < PyTuple_GET_SIZE(names); at++) {
        PyObject *name = PyTuple_GET_ITEM(names, at), *value = args[count + at];
        size_t which = 0, known = Py_ARRAY_LENGTH(END_ARGUMENTS);
        while (which < known && PyUnicode_CompareWithASCIIString(name, END_ARGUMENTS[which].name))
            which++;
        if (which == known && !PyUnicode_CompareWithASCIIString(name, "error")) *error = value;
        else if (which == known) return PyErr_Format(PyExc_TypeError, "end takes no %R", name), -1;
        else if (set_count(step, END_ARGUMENTS[which].offset, value) < 0) return -1;
    }
    return 0;
}

/* Returns -1 for KeyboardInterrupt and the like. */
HOT static int end_step(Step *step, PyObject *error, int64_t end_ns) {
    Scope *scope = SCOPE(step);
    int status = 0;
    step->cost.lacks_cost |= error != Py_None; /* it did only some of its work */
    int64_t wall_ns = step->wall_ns == UNKNOWN ? end_ns - step->start_ns : step->wall_ns;
    bool is_plain = !(step->is_due || step->is_watched || step->weight > 0 || error != Py_None ||
                      wall_ns > scope->slow_ns);
    if (!is_plain && !step->is_counted_elsewhere) {
        PyObject *method = PyObject_GetAttr((PyObject *)step, state.end_watched);
        PyObject *done = method ? PyObject_CallFunction(method, "OL", error, (long long)end_ns) : NULL;
        Py_XDECREF(method);
        if (!done) status = step_aside();
        Py_XDECREF(done);
    }
    if (!step->ended) { /* whatever went wrong above, it must not stay open */
        count_step(step, end_ns);
        scope->unseen_steps++, scope->unseen_ns += step->wall_ns;
        scope->excess_ns += step->wall_ns - scope->usual_ns;
        if (scope->excess_ns < 0) scope->excess_ns = 0;
        if (scope->excess_ns > scope->patience_ns) scope->countdown = 1;
    }
    if (status < 0) return -1;
    /* An ended step is as good as none, so the variable is set only to uncover an outer one. */
    if (step->outer && step_out(step) < 0) return step_aside();
    Py_CLEAR(step->outer);
    Py_CLEAR(step->owner);
    Lane *lane = step->buffer.lane;
    lane = lane && owns(lane) ? (Lane *)Py_NewRef(lane) : get_lane();
    if (!lane) return step_aside();
    Py_XSETREF(lane->finished, Py_NewRef(step));
    Py_DECREF(lane);
    state.upkeep_ns += now() - end_ns;
    return 0;
}

HOT static PyObject *Step_end(Step *self, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    int64_t end_ns = now();
    PyObject *error = Py_None;
    if (self->ended || !self->is_open) Py_RETURN_NONE;
    if (set_counts(self, args, count, names, &error) < 0 && step_aside() < 0) return NULL;
    return end_step(self, error, end_ns) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *Step_pass_over(Step *self, PyObject *UNUSED(ignored)) {
    if (self->weight == UNKNOWN && !self->is_due && self->is_open)
        self->weight = 0, SCOPE(self)->passed++;
    return PyBool_FromLong(self->weight != UNKNOWN);
}

#define COUNT(name) OPTIONAL(Step, #name, counts.name)
static PyTypeObject StepType = {
    TYPE(Step, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC), .tp_base = &StepBufferType,
    .tp_new = Step_new, .tp_init = Step_init, .tp_dealloc = (destructor)Step_dealloc,
    .tp_traverse = (traverseproc)Step_traverse, .tp_clear = (inquiry)Step_clear,
    .tp_free = PyObject_GC_Del, .tp_dictoffset = offsetof(Step, dict),
    .tp_weaklistoffset = offsetof(Step, weak_references),
    .tp_methods = (PyMethodDef[]){METHOD("end", Step_end, METH_FASTCALL | METH_KEYWORDS),
                                  METHOD("count", Step_count, METH_O),
                                  METHOD("pass_over", Step_pass_over, METH_NOARGS),
                                  METHOD("set_aside", Step_set_aside, METH_NOARGS), {0}},
    .tp_getset = (PyGetSetDef[]){
        {"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL},
        COUNT(sequences), COUNT(context_tokens), COUNT(input_tokens), COUNT(output_tokens),
        COUNT(cached_tokens), OPTIONAL(Step, "implied_input", implied_input), OPTIONAL(Step, "weight", weight),
        OPTIONAL(Step, "implied_output", implied_output), OPTIONAL(Step, "wall_ns", wall_ns), {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER(Step, counter, T_OBJECT, READONLY), MEMBER(Step, outer, T_OBJECT, READONLY),
        MEMBER(Step, requests, T_OBJECT, READONLY), MEMBER(Step, trace, T_OBJECT, 0),
        MEMBER(Step, owner, T_OBJECT, 0), MEMBER(Step, start_ns, T_LONGLONG, 0),
        MEMBER(Step, ended, T_BOOL, 0), MEMBER(Step, is_due, T_BOOL, READONLY),
        MEMBER(Step, is_watched, T_BOOL, 0), MEMBER(Step, is_counted_elsewhere, T_BOOL, 0), {0}}};
#undef COUNT

/* ---- StepCounter ---- */

static PyObject *StepCounter_new(PyTypeObject *type, PyObject *args, PyObject *UNUSED(kwargs)) {
    PyObject *model, *kind, *find_scope;
    PyTypeObject *step_type;
    if (!PyArg_ParseTuple(args, "OOOO!", &model, &kind, &find_scope, &PyType_Type, &step_type))
        return NULL;
    if (!PyType_IsSubtype(step_type, &StepType))
        return PyErr_Format(PyExc_TypeError, "a counter makes a kind of Step");
    StepCounter *self = (StepCounter *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->model = Py_NewRef(model);
    self->kind = Py_NewRef(kind);
    self->find_scope = Py_NewRef(find_scope);
    self->step_type = (PyTypeObject *)Py_NewRef(step_type);
    return (PyObject *)self;
}

static int StepCounter_traverse(StepCounter *self, visitproc visit, void *arg) {
    Py_VISIT(self->scope);
    Py_VISIT(self->step_type);
    Py_VISIT(self->find_scope);
    return 0;
}

static void StepCounter_dealloc(StepCounter *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->scope);
    Py_DECREF(self->step_type);
    Py_DECREF(self->find_scope);
    Py_DECREF(self->model);
    Py_DECREF(self->kind);
    Py_TYPE(self)->tp_free(self);
}

/* Gives a step the requests that it is to serve: those given, or else the one that is open. */
HOT static int take_requests(Step *step, PyObject *given) {
    if (given != Py_None) {
        bool fits = PyTuple_CheckExact(given);
        for (Py_ssize_t at = 0; fits && at < PyTuple_GET_SIZE(given); at++)
            fits = PyObject_TypeCheck(PyTuple_GET_ITEM(given, at), &RequestClockType);
        if (!fits) return PyErr_Format(PyExc_TypeError, "requests must be a tuple of requests"), -1;
        Py_SETREF(step->requests, Py_NewRef(given));
        return 0;
    }
    PyObject *open, *requests = step->requests;
    if (PyContextVar_Get(state.current_request, Py_None, &open) < 0) return -1;
    bool serves = open != Py_None && (Py_TYPE(open)->tp_base == &RequestClockType ||
                                      PyObject_TypeCheck(open, &RequestClockType)) &&
                  !((RequestClock *)open)->ended;
    if (PyTuple_GET_SIZE(requests) != serves || (serves && PyTuple_GET_ITEM(requests, 0) != open))
        if ((requests = serves ? PyTuple_Pack(1, open) : PyTuple_New(0)))
            Py_SETREF(step->requests, requests);
    Py_DECREF(open);
    return requests ? 0 : -1;
}

/* Our work for it began at `since_ns`. Call this last, or another thread could retire the scope. */
HOT static int open_step(Step *step, StepCounter *counter, int64_t since_ns, int64_t start_ns) {
    PyObject *trace = NULL, *earlier[] = {(PyObject *)step->counter, step->trace, step->buffer.scope,
                                          step->buffer.table};
    if (PyThreadState_Get()->id != state.stepping_thread && meet_thread() < 0) return -1;
    while (!counter->scope || !counter->scope->is_live) {
        PyObject *found =
            PyObject_CallFunctionObjArgs(counter->find_scope, counter->model, counter->kind, NULL);
        if (found && !(PyObject_TypeCheck(found, &ScopeType) && ((Scope *)found)->table)) {
            PyErr_SetString(PyExc_TypeError, "a model and kind must resolve to a Scope");
            Py_CLEAR(found);
        }
        if (!found) return -1;
        Py_XSETREF(counter->scope, (Scope *)found);
    }
    if (state.trace_variable) PyContextVar_Get(state.trace_variable, NULL, &trace);
    Scope *scope = counter->scope;
    step->counter = (StepCounter *)Py_NewRef(counter), step->trace = trace;
    step->buffer.scope = Py_NewRef(scope);
    if (step->buffer.table == scope->table) earlier[3] = NULL; /* which spares touching it */
    else step->buffer.table = Py_NewRef(scope->table);
    step->newer = NULL;
    if ((step->older = scope->newest)) step->older->newer = step;
    scope->newest = step;
    step->is_open = true, step->ended = step->buffer.is_sealed = false;
    step->is_due = scope->countdown <= 1;
    scope->countdown -= !step->is_due;
    int64_t now_ns = now();
    step->start_ns = start_ns == UNKNOWN ? now_ns : start_ns;
    change_open_steps(step, step->start_ns, 1);
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(step->requests); at++) {
        RequestClock *request = REQUEST(step, at);
        if (!request->ended && request->activity)
            serve_request(&request->of, &request->activity->of, step->start_ns);
    }
    state.upkeep_ns += now_ns - since_ns;
    for (size_t at = 0; at < Py_ARRAY_LENGTH(earlier); at++) Py_XDECREF(earlier[at]);
    return 0;
}

static PyObject *StepCounter_begin(StepCounter *self, PyObject *const *args, Py_ssize_t count) {
    int64_t since_ns = now(), start_ns = UNKNOWN;
    if (count > 2) return PyErr_Format(PyExc_TypeError, "begin takes requests and a start");
    if (count > 1 && to_optional(args[1], &start_ns) < 0) return NULL;
    Lane *lane = get_lane();
    Step *step = lane ? (Step *)Step_new(self->step_type, NULL, NULL) : NULL;
    PyObject *token = NULL;
    if (step && get_open_step(lane, (Step **)&step->outer) == 0 &&
        take_requests(step, count ? args[0] : Py_None) == 0 &&
        (token = PyContextVar_Set(state.current_step, (PyObject *)step))) Py_CLEAR(lane->finished);
    if (!token || open_step(step, self, since_ns, start_ns) < 0) Py_CLEAR(step);
    Py_XDECREF(token);
    Py_XDECREF(lane);
    return (PyObject *)step;
}

/* The lane's last plain step, if nobody else has it and nothing was added to it; else a new one. */
HOT static Step *fresh_plain_step(Lane *lane, PyTypeObject *type) {
    Py_CLEAR(lane->finished);
    Step *step = (Step *)lane->plain;
    if (step && Py_REFCNT(step) == 1 && Py_IS_TYPE(step, type) && !step->is_open && !step->dict &&
        !step->weak_references && !step->buffer.calls && !step->buffer.overhead_ns &&
        !step->is_watched && !step->is_counted_elsewhere) {
        forget_counts(step);
        return (Step *)Py_NewRef(step);
    }
    if ((step = (Step *)Step_new(type, NULL, NULL))) {
        step->buffer.is_sealed = true; /* so that it takes no calls until it is opened */
        hold_plain(lane, &step->buffer);
    }
    return step;
}

/* Sets `*begun` to NULL if the step would not be plain. Returns -1 for an interrupt. */
HOT static int begin_plain(StepCounter *counter, PyObject *owner, int64_t since_ns, Step **begun) {
    Step *step = *begun = NULL;
    Scope *scope = counter->scope;
    if (!(state.enabled && scope && scope->is_live && scope->countdown > 1) || scope->spans_contexts)
        return 0;
    Py_INCREF(counter), Py_INCREF(owner); /* a finalizer may take them from the caller */
    Lane *lane = own_lane_or(borrow_lane);
    if (lane && !lane->depth && get_open_step(lane, &step) == 0 && !step &&
        (step = fresh_plain_step(lane, counter->step_type)) && take_requests(step, Py_None) == 0 &&
        open_step(step, counter, since_ns, UNKNOWN) == 0) {
        Py_XSETREF(step->owner, Py_NewRef(owner));
        step->weight = step->buffer.calls_weight = 0;
        SCOPE(step)->passed++;
        *begun = step, step = NULL;
    }
    Py_XDECREF(step);
    Py_XDECREF(lane);
    Py_DECREF(counter), Py_DECREF(owner);
    return *begun || !PyErr_Occurred() ? 0 : step_aside();
}

HOT static PyObject *StepCounter_begin_plain(StepCounter *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "begin_plain takes an owner and a time");
    Step *step;
    int64_t since_ns = PyLong_AsLongLong(args[1]);
    if ((since_ns == -1 && PyErr_Occurred()) || begin_plain(self, args[0], since_ns, &step) < 0) return NULL;
    return step ? (PyObject *)step : Py_NewRef(Py_None);
}

static PyTypeObject StepCounterType = {
    TYPE(StepCounter, Py_TPFLAGS_HAVE_GC), .tp_new = StepCounter_new,
    .tp_traverse = (traverseproc)StepCounter_traverse, .tp_dealloc = (destructor)StepCounter_dealloc,
    .tp_methods = (PyMethodDef[]){METHOD("begin", StepCounter_begin, METH_FASTCALL),
                                  METHOD("begin_plain", StepCounter_begin_plain, METH_FASTCALL), {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER(StepCounter, model, T_OBJECT, READONLY), MEMBER(StepCounter, kind, T_OBJECT, READONLY),
        {0}}};
