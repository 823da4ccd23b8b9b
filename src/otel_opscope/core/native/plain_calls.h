/* Counts a torch model's commonest calls with no Python: a call with one batch tensor, and a step of
 * `generate` with one sequence. A step's work evicts our code from the processor's caches, and each
 * line of Python then takes about a microsecond. */

typedef struct {
    PyObject_HEAD
    PyObject *owner, *plain_steps, *plain_step, *decode_steps, *criteria, *costs;
    int64_t width, written, prompts, unread_prompt, padding, mark_ns;
    char is_one_row, is_decoding, keeps_all_logits, holds_output;
} StepLoop;

typedef struct {
    PyObject_HEAD
    PyObject *module, *owner, *inner, *probe, *plain_steps, *costs;
} PlainCaller;

static struct {
    PyObject *tensor_type, *method, *vetoes, *shape, *is_cpu, *call;
} calling;

static PyTypeObject StepLoopType;
#define IS_SET(field) ((field) && (field) != Py_None)
#define IS_COUNTER(field) ((field) && Py_IS_TYPE(field, &StepCounterType))
#define IS_COSTS(field) ((field) && Py_TYPE(field)->tp_base == &StepCostsType)

/* The rows of a lone batch on the host, UNKNOWN if it has one dimension, or -1 for any other call.
 * `*found` gets a reference to its shape, or stays NULL. */
HOT static int64_t plain_rows(PyObject *args, PyObject *kwargs, PyObject **found) {
    PyObject *first = PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, 0) : Py_None;
    if ((PyObject *)Py_TYPE(first) != calling.tensor_type || (kwargs && PyDict_GET_SIZE(kwargs)))
        return -1;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(calling.vetoes); at++) {
        PyObject *answer = PyObject_CallNoArgs(PyTuple_GET_ITEM(calling.vetoes, at));
        int is_vetoed = answer ? answer != Py_False && PyObject_IsTrue(answer) : -1;
        Py_XDECREF(answer);
        if (is_vetoed) return -1;
    }
    PyObject *is_cpu = PyObject_GetAttr(first, calling.is_cpu);
    PyObject *shape = *found = is_cpu == Py_True ? PyObject_GetAttr(first, calling.shape) : NULL;
    int64_t rows = !shape || !PyTuple_Check(shape) ? -1
                   : PyTuple_GET_SIZE(shape) > 1   ? PyLong_AsLongLong(PyTuple_GET_ITEM(shape, 0))
                                                   : UNKNOWN;
    Py_XDECREF(is_cpu);
    return rows;
}

/* Charges a call by its arguments' shapes, unless one of them may hide others. */
HOT static int charge_call(PlainCaller *self, Step *step, PyObject *args, PyObject *first_shape) {
    if (!IS_COSTS(self->costs) || !IS_SET(((StepCosts *)self->costs)->by_shapes)) return 0;
    if (PyTuple_GET_SIZE(args) == 1 && charge_as_last((StepCosts *)self->costs, step, first_shape)) return 0;
    PyObject *shapes = PyTuple_New(PyTuple_GET_SIZE(args)), *costs = Py_NewRef(self->costs);
    for (Py_ssize_t at = 0; shapes && at < PyTuple_GET_SIZE(args); at++) {
        PyObject *given = PyTuple_GET_ITEM(args, at), *shape = NULL;
        if (!at) shape = Py_NewRef(first_shape);
        else if ((PyObject *)Py_TYPE(given) == calling.tensor_type) shape = PyObject_GetAttr(given, calling.shape);
        else if (given == Py_None || PyBool_Check(given) || PyLong_CheckExact(given)) shape = Py_NewRef(given);
        if (shape) PyTuple_SET_ITEM(shapes, at, shape);
        else Py_CLEAR(shapes);
    }
    if (shapes) charge_shapes((StepCosts *)costs, step, shapes);
    else if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear(); /* nested */
    Py_XDECREF(shapes);
    Py_DECREF(costs);
    return PyErr_Occurred() ? step_aside() : 0;
}

/* A borrowed reference, which the context holds; NULL if there is none. */
HOT static StepLoop *find_loop(void) {
    PyObject *found;
    if (PyContextVar_Get(state.current_loop, Py_None, &found) < 0) return PyErr_Clear(), NULL;
    Py_DECREF(found);
    return Py_TYPE(found)->tp_base == &StepLoopType ? (StepLoop *)found : NULL;
}

/* 1 if a loop of this model's has a plain step open, which is begun here if need be. */
HOT static int is_in_plain_loop(PlainCaller *self, int64_t since_ns) {
    StepLoop *loop = find_loop();
    if (!loop || loop->owner != self->owner) return 0;
    if (IS_SET(loop->plain_step) || !IS_COUNTER(loop->plain_steps)) return IS_SET(loop->plain_step);
    Step *step;
    Py_INCREF(loop);
    int status = begin_plain((StepCounter *)loop->plain_steps, self->owner, since_ns, &step);
    if (step) Py_XSETREF(loop->plain_step, (PyObject *)step);
    Py_DECREF(loop);
    return step ? 1 : status;
}

static PyObject *call_general(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *general = PyObject_GetAttr(self, calling.call);
    PyObject *result = general ? PyObject_Call(general, args, kwargs) : NULL;
    Py_XDECREF(general);
    return result;
}

/* Ends the step of a call that gave `result`, which is NULL if it raised. Returns that result. */
HOT static PyObject *end_with(Step *step, PyObject *result) {
    if (!step || step->ended) return result; /* a forked child finds it ended */
    if (result) {
        if (end_step(step, Py_None, now()) < 0) Py_CLEAR(result);
        return result;
    }
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    end_step(step, error, now());
    PyErr_Restore(type, error, traceback);
    return NULL;
}

HOT static PyObject *call_plainly(PlainCaller *self, PyObject *module, Step *step, int64_t host_ns,
                                  PyObject *args, PyObject *kwargs) {
    PyObject *target = IS_SET(self->inner) ? Py_NewRef(self->inner) : PyObject_GetAttr(module, calling.method);
    if (target) count_upkeep(host_ns);
    PyObject *result = target ? PyObject_Call(target, args, kwargs) : NULL;
    Py_XDECREF(target);
    return end_with(step, result);
}

HOT static PyObject *PlainCaller_call(PlainCaller *self, PyObject *args, PyObject *kwargs) {
    int64_t since_ns = now(), host_ns = since_ns - state.upkeep_ns, rows;
    __builtin_prefetch(self->costs), __builtin_prefetch((char *)self->costs + 64);
    PyObject *caller = self_at(false), *result = NULL, *shape = NULL;
    Step *step = NULL;
    int status = 0;
    if (self->owner && !IS_SET(self->probe) && caller != Py_None && self->module &&
        PyWeakref_CheckRefExact(self->module) && caller == ((PyWeakReference *)self->module)->wr_object) {
        if (!IS_COUNTER(self->plain_steps)) {
            status = is_in_plain_loop(self, since_ns);
        } else if ((rows = plain_rows(args, kwargs, &shape)) == -1) {
            if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) status = -1;
            else PyErr_Clear(); /* a nested tensor has no shape */
        } else if (IS_COUNTER(self->plain_steps)) { /* still, though another thread may have run */
            status = begin_plain((StepCounter *)self->plain_steps, self->owner, since_ns, &step);
            if (step) status = 1, step->counts.sequences = rows;
            if (step && charge_call(self, step, args, shape) < 0) status = -1;
        }
    }
    if (status > 0) result = call_plainly(self, caller, step, host_ns, args, kwargs);
    if (!status) result = call_general((PyObject *)self, args, kwargs);
    Py_XDECREF(step);
    Py_XDECREF(shape);
    Py_DECREF(caller);
    return result;
}

/* Ends a lone sequence's plain step, now that it has grown to be `sequences`. */
HOT static int end_loops_step(StepLoop *loop, PyObject *sequences) {
    int64_t end_ns = now(), width = -1;
    PyObject *shape = PyObject_GetAttr(sequences, calling.shape);
    if (shape && PyTuple_Check(shape) && PyTuple_GET_SIZE(shape) > 1)
        width = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, 1));
    Py_XDECREF(shape);
    if (PyErr_Occurred()) return step_aside();
    Step *step = (Step *)loop->plain_step;
    if (!step || !is_step((PyObject *)step)) return 0;
    loop->plain_step = Py_NewRef(Py_None);
    int64_t grown = width > loop->width ? width - loop->width : 0, context = loop->prompts + loop->written;
    step->counts.sequences = 1, step->counts.context_tokens = context ? context : UNKNOWN;
    step->implied_input = plus(step->implied_input, loop->unread_prompt);
    step->implied_output = plus(step->implied_output, loop->holds_output ? 0 : grown);
    if (IS_COSTS(loop->costs)) {
        const struct cost_model *model = &((StepCosts *)loop->costs)->of;
        struct work work = {.positions = !loop->is_decoding && loop->padding > 0 ? loop->padding : 0};
        add_sequence(&work, context, loop->is_decoding ? 1 : loop->unread_prompt, model->window);
        work.logit_rows = loop->keeps_all_logits ? work.positions : 1;
        add_work(&step->cost, model, &work);
    }
    loop->width = width, loop->written += grown, loop->unread_prompt = 0, loop->mark_ns = end_ns;
    if (!loop->is_decoding) {
        step->counts.padding_tokens = loop->padding, loop->is_decoding = true;
        Py_XSETREF(loop->plain_steps, Py_XNewRef(loop->decode_steps));
    }
    int status = step->ended ? 0 : end_step(step, Py_None, end_ns);
    Py_DECREF(step);
    return status;
}

/* The step's sums can be on their way while the host's own criteria run. */
static inline void prefetch_for_end(Step *step) {
    for (size_t at = 0; at < sizeof(Step); at += 64) __builtin_prefetch((char *)step + at);
    char *scope = (char *)step->buffer.scope;
    for (size_t at = 0; at < offsetof(Series, sums.buckets); at += 64) __builtin_prefetch(scope + at);
    __builtin_prefetch(scope + sizeof(Series)), __builtin_prefetch(scope + sizeof(Series) + 64);
    __builtin_prefetch(step->buffer.lane), __builtin_prefetch(step->counter), __builtin_prefetch(step->requests);
}

HOT static PyObject *Criteria_call(PyObject *self, PyObject *args, PyObject *kwargs) {
    int64_t host_ns = now() - state.upkeep_ns;
    StepLoop *loop = find_loop();
    if (!(loop && loop->criteria == self && loop->is_one_row && IS_SET(loop->plain_step) &&
          PyTuple_GET_SIZE(args) == 2) || (kwargs && PyDict_GET_SIZE(kwargs)))
        return call_general(self, args, kwargs);
    Py_INCREF(loop);
    if (is_step(loop->plain_step)) prefetch_for_end((Step *)loop->plain_step);
    for (size_t at = 0; at < sizeof(StepCosts); at += 64) __builtin_prefetch((char *)loop->costs + at);
    PyObject *given[] = {self, PyTuple_GET_ITEM(args, 0), PyTuple_GET_ITEM(args, 1)};
    PyObject *ask = PyObject_GetAttr((PyObject *)Py_TYPE(self)->tp_base, calling.call);
    if (ask) count_upkeep(host_ns);
    PyObject *done = ask ? PyObject_Vectorcall(ask, given, 3, NULL) : NULL;
    if (done && end_loops_step(loop, given[1]) < 0) Py_CLEAR(done);
    Py_XDECREF(ask);
    Py_DECREF(loop);
    return done;
}

static PyObject *Loop_take_answers(PyObject *UNUSED(type), PyObject *criteria) {
    if (!PyType_Check(criteria) || !calling.call)
        return PyErr_Format(PyExc_TypeError, "take_answers takes a class, after take_calls");
    ((PyTypeObject *)criteria)->tp_call = Criteria_call;
    Py_RETURN_NONE;
}

/* The subclass keeps its `__call__`, which a tracing compiler reads. Only real calls come here. */
static PyObject *PlainCaller_take_calls(PyTypeObject *subclass, PyObject *args) {
    PyObject *tensor_type, *method, *vetoes;
    if (!PyArg_ParseTuple(args, "UO!O!", &method, &PyType_Type, &tensor_type, &PyTuple_Type, &vetoes))
        return NULL;
    if (!(calling.shape = PyUnicode_InternFromString("shape")) ||
        !(calling.call = PyUnicode_InternFromString("__call__")) ||
        !(calling.is_cpu = PyUnicode_InternFromString("is_cpu"))) return NULL;
    /* Any earlier ones are never freed, since a call may be using them. */
    calling.tensor_type = Py_NewRef(tensor_type), calling.vetoes = Py_NewRef(vetoes);
    calling.method = Py_NewRef(method);
    subclass->tp_call = (ternaryfunc)PlainCaller_call;
    Py_RETURN_NONE;
}

/* These types, and KnownBatches, begin with a row of six references. */
enum { REFERENCE_COUNT = 6 };

static int traverse_references(PyObject *self, visitproc visit, void *arg) {
    for (int at = 0; at < REFERENCE_COUNT; at++) Py_VISIT(((PyObject **)(self + 1))[at]);
    return 0;
}

static int clear_references(PyObject *self) {
    for (int at = 0; at < REFERENCE_COUNT; at++) Py_CLEAR(((PyObject **)(self + 1))[at]);
    return 0;
}

static void dealloc_references(PyObject *self) {
    PyObject_GC_UnTrack(self);
    clear_references(self);
    Py_TYPE(self)->tp_free(self);
}

#define REFERENCES(type)                                                                    \
    TYPE(type, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC), .tp_new = PyType_GenericNew,      \
    .tp_traverse = traverse_references, .tp_clear = clear_references, .tp_dealloc = dealloc_references
static PyTypeObject StepLoopType = {
    REFERENCES(StepLoop),
    .tp_methods = (PyMethodDef[]){METHOD("take_answers", Loop_take_answers, METH_O | METH_CLASS), {0}},
    .tp_getset = (PyGetSetDef[]){OPTIONAL(StepLoop, "padding", padding), {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER_AT(StepLoop, "instrumented", owner, T_OBJECT_EX, 0), MEMBER(StepLoop, plain_steps, T_OBJECT_EX, 0),
        MEMBER(StepLoop, plain_step, T_OBJECT_EX, 0), MEMBER(StepLoop, decode_steps, T_OBJECT_EX, 0),
        MEMBER(StepLoop, criteria, T_OBJECT_EX, 0), MEMBER(StepLoop, width, T_LONGLONG, 0),
        MEMBER(StepLoop, written, T_LONGLONG, 0), MEMBER(StepLoop, prompts, T_LONGLONG, 0),
        MEMBER(StepLoop, unread_prompt, T_LONGLONG, 0), MEMBER(StepLoop, mark_ns, T_LONGLONG, 0),
        MEMBER(StepLoop, costs, T_OBJECT, 0), MEMBER(StepLoop, keeps_all_logits, T_BOOL, 0),
        MEMBER(StepLoop, is_one_row, T_BOOL, 0), MEMBER(StepLoop, is_decoding, T_BOOL, 0),
        MEMBER(StepLoop, holds_output, T_BOOL, 0), {0}}};
static PyTypeObject PlainCallerType = {
    REFERENCES(PlainCaller),
    .tp_methods = (PyMethodDef[]){METHOD("take_calls", PlainCaller_take_calls, METH_VARARGS | METH_CLASS), {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER(PlainCaller, module, T_OBJECT_EX, 0), MEMBER_AT(PlainCaller, "instrumented", owner, T_OBJECT_EX, 0),
        MEMBER(PlainCaller, inner, T_OBJECT_EX, 0), MEMBER(PlainCaller, probe, T_OBJECT_EX, 0),
        MEMBER(PlainCaller, plain_steps, T_OBJECT_EX, 0), MEMBER(PlainCaller, costs, T_OBJECT, 0), {0}}};
