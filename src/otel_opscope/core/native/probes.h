/* Probes time the host's callables during a detailed step, and must never change what they do. */

/* ---- The `self` of a running method, read without the copy of its locals that `f_locals` leaves ---- */

static PyObject *self_in(PyFrameObject *frame) {
    PyObject *found = NULL;
#if PY_MINOR_VERSION >= 12
    if (frame && !(found = PyFrame_GetVarString(frame, "self"))) PyErr_Clear();
    return found ? found : Py_NewRef(Py_None);
#else
#if PY_MINOR_VERSION == 11
    if (frame && frame->f_frame->f_code->co_argcount && frame->f_frame->stacktop)
        found = frame->f_frame->localsplus[0];
#else
    if (frame && frame->f_code->co_argcount) {
        PyCodeObject *code = frame->f_code;
        found = frame->f_localsplus[0];
        for (Py_ssize_t at = 0; code->co_cell2arg && at < PyTuple_GET_SIZE(code->co_cellvars); at++)
            if (code->co_cell2arg[at] == 0) found = frame->f_localsplus[code->co_nlocals + at];
    }
#endif
    if (found && PyCell_Check(found)) found = PyCell_GET(found);
    return Py_NewRef(found ? found : Py_None);
#endif
}

static PyObject *module_self_in(PyObject *UNUSED(module), PyObject *frame) {
    if (!PyFrame_Check(frame)) return PyErr_Format(PyExc_TypeError, "self_in takes a frame");
    return self_in((PyFrameObject *)frame);
}

/* Of the Python frame that is running, or of its caller. */
static PyObject *self_at(bool of_caller) {
#if PY_MINOR_VERSION == 11 /* which spares making frame objects */
    _PyInterpreterFrame *frame = PyThreadState_Get()->cframe->current_frame;
    if (frame && of_caller) frame = frame->previous;
    PyObject *found = frame && frame->f_code->co_argcount ? frame->localsplus[0] : NULL;
    if (found && PyCell_Check(found)) found = PyCell_GET(found);
    return Py_NewRef(found ? found : Py_None);
#else
    PyFrameObject *frame = PyEval_GetFrame(), *back = frame && of_caller ? PyFrame_GetBack(frame) : NULL;
    PyObject *found = self_in(of_caller ? back : frame);
    Py_XDECREF(back);
    return found;
#endif
}

HOT static PyObject *module_calling_self(PyObject *UNUSED(module), PyObject *UNUSED(ignored)) {
    return self_at(true);
}

/* ---- ByShapes: the timer that a cost function last gave, for as long as the shapes repeat ---- */

typedef struct {
    PyObject_HEAD
    PyObject *timer;
    uint64_t shapes; /* a hash, since objects to compare would be cold */
    PyObject *tensor_type, *shape_name, *dtype_name, *cost;
    PyObject *mask_name; /* attention's, or NULL */
    int leading;
} ByShapes;

static PyTypeObject ByShapesType;

static inline uint64_t mixed(uint64_t hash, uintptr_t word) {
    return ((hash << 23 | hash >> 41) ^ word) * UINT64_C(0x9E3779B97F4A7C15);
}

static bool mix_tensor(ByShapes *self, PyObject *tensor, bool needs_one_row, uint64_t *hash) {
    PyObject *shape = PyObject_GetAttr(tensor, self->shape_name);
    PyObject *dtype = shape ? PyObject_GetAttr(tensor, self->dtype_name) : NULL;
    bool is_known = dtype && PyTuple_Check(shape);
    for (Py_ssize_t at = 0; is_known && at < PyTuple_GET_SIZE(shape); at++) {
        if (!(is_known = PyLong_CheckExact(PyTuple_GET_ITEM(shape, at)))) break;
        uint64_t size = PyLong_AsUnsignedLongLongMask(PyTuple_GET_ITEM(shape, at));
        is_known = size == 1 || !(needs_one_row && at == PyTuple_GET_SIZE(shape) - 2);
        *hash = mixed(*hash, size);
    }
    *hash = mixed(*hash, (uintptr_t)dtype);
    Py_XDECREF(shape);
    Py_XDECREF(dtype);
    return is_known;
}

static bool has_mask(ByShapes *self, PyObject *args, Py_ssize_t at, PyObject *kwargs) {
    if (!self->mask_name) return false;
    PyObject *mask = at < PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, at)
                                                 : kwargs ? PyDict_GetItem(kwargs, self->mask_name) : NULL;
    return mask && mask != Py_None;
}

/* False if some tensor of the call's might be missed. */
static bool hash_shapes(ByShapes *self, PyObject *args, PyObject *kwargs, PyObject *result, uint64_t *hash) {
    int found = 0;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(args); at++) {
        PyObject *each = PyTuple_GET_ITEM(args, at);
        if ((PyObject *)Py_TYPE(each) == self->tensor_type) {
            if (!mix_tensor(self, each, self->mask_name && !found, hash)) return false;
            if (++found == self->leading) return !has_mask(self, args, at + 1, kwargs);
        } else if (PyMapping_Check(each) && (at || !self->leading)) { /* the first may be a `self` */
            return false;
        }
    }
    if (PyTuple_CheckExact(result) && PyTuple_GET_SIZE(result)) result = PyTuple_GET_ITEM(result, 0);
    return !self->mask_name && !(kwargs && PyDict_GET_SIZE(kwargs)) &&
           (PyObject *)Py_TYPE(result) == self->tensor_type && mix_tensor(self, result, false, hash);
}

static PyObject *cost_by_shapes(ByShapes *self, PyObject *subject, PyObject *args, PyObject *kwargs,
                                PyObject *result) {
    uint64_t shapes = 1;
    __builtin_prefetch(self->timer);
    bool is_simple = hash_shapes(self, args, kwargs, result, &shapes);
    if (is_simple && self->timer && shapes == self->shapes) return Py_NewRef(self->timer);
    if (!is_simple && PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
        PyErr_Clear(); /* a nested tensor has no shape */
    }
    PyObject *named = kwargs ? Py_NewRef(kwargs) : PyDict_New();
    PyObject *timer = named ? PyObject_CallFunctionObjArgs(self->cost, subject, args, named, result, NULL) : NULL;
    Py_XDECREF(named);
    if (timer && is_simple) {
        self->shapes = shapes;
        Py_XSETREF(self->timer, Py_NewRef(timer));
    }
    return timer;
}

static PyObject *ByShapes_new(PyTypeObject *type, PyObject *args, PyObject *UNUSED(kwargs)) {
    PyObject *cost, *tensor_type, *mask_name = NULL;
    int leading = 0;
    if (!PyArg_ParseTuple(args, "OO!|iU", &cost, &PyType_Type, &tensor_type, &leading, &mask_name)) return NULL;
    ByShapes *self = (ByShapes *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->cost = Py_NewRef(cost), self->mask_name = Py_XNewRef(mask_name);
    self->tensor_type = Py_NewRef(tensor_type), self->leading = leading;
    if (!(self->shape_name = PyUnicode_InternFromString("shape")) ||
        !(self->dtype_name = PyUnicode_InternFromString("dtype"))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void ByShapes_dealloc(ByShapes *self) {
    PyObject *held[] = {self->cost, self->tensor_type, self->shape_name, self->dtype_name,
                        self->mask_name, self->timer};
    for (size_t at = 0; at < Py_ARRAY_LENGTH(held); at++) Py_XDECREF(held[at]);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject ByShapesType = {TYPE(ByShapes, 0), .tp_new = ByShapes_new,
                                    .tp_dealloc = (destructor)ByShapes_dealloc};

/* ---- What a plan of probes depends on ---- */

/* A step leaves every module out of the caches. So they are taken a few at a time, and each loop
   follows one pointer for them all, which lets the waits overlap. */
enum { MODULES_AT_ONCE = 16, MOST_NAMES = 8, LINE_BYTES = 64 };

static inline void prefetch_table(PyObject *table, int lines) {
    PyDictObject *dict = (PyDictObject *)table;
    for (int line = 0; line < lines; line++)
        __builtin_prefetch((char *)(dict->ma_values ? (void *)dict->ma_values : dict->ma_keys) + line * LINE_BYTES);
}

static inline PyObject *referent(PyObject *reference) {
    PyObject *found = PyWeakref_CheckRef(reference) ? ((PyWeakReference *)reference)->wr_object : Py_None;
    return Py_REFCNT(found) ? found : Py_None;
}

/* The `__dict__` of each, or NULL where it is gone. The caller releases them, also after an error. */
static bool states_of(PyObject *const *references, int count, PyObject **states) {
    bool is_well = true;
    for (int at = 0; at < count; at++) __builtin_prefetch(references[at]);
    for (int at = 0; at < count; at++) {
        if (!PyWeakref_CheckRef(references[at])) continue;
        PyObject **part = (PyObject **)((PyWeakReference *)references[at])->wr_object;
        __builtin_prefetch(part), __builtin_prefetch(part - 4); /* its dictionary may lie before it */
    }
    for (int at = 0; at < count; at++) {
        PyObject *part = Py_NewRef(is_well ? referent(references[at]) : Py_None);
        states[at] = part == Py_None ? NULL : PyObject_GenericGetDict(part, NULL);
        is_well &= states[at] || part == Py_None;
        Py_DECREF(part);
    }
    for (int at = 0; at < count; at++)
        if (states[at]) prefetch_table(states[at], 6);
    return is_well;
}

static PyObject *module_fingerprint(PyObject *UNUSED(module), PyObject *args) {
    PyObject *references, *names, *items;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &references, &PyTuple_Type, &names)) return NULL;
    if (PyTuple_GET_SIZE(names) > MOST_NAMES) return PyErr_Format(PyExc_ValueError, "too many names");
    items = PyList_New(0);
    uint64_t hash = 0;
    int each = (int)PyTuple_GET_SIZE(names);
    for (Py_ssize_t from = 0; items && from < PyTuple_GET_SIZE(references); from += MODULES_AT_ONCE) {
        int count = (int)Py_MIN(MODULES_AT_ONCE, PyTuple_GET_SIZE(references) - from);
        PyObject *states[MODULES_AT_ONCE], *values[MODULES_AT_ONCE * MOST_NAMES], *item;
        if (!states_of(&PyTuple_GET_ITEM(references, from), count, states)) Py_CLEAR(items);
        for (int at = 0; at < count; at++) {
            hash = mixed(hash, (uintptr_t)Py_TYPE(referent(PyTuple_GET_ITEM(references, from + at))));
            for (int name = 0; name < each; name++)
                values[at * each + name] =
                    states[at] ? Py_XNewRef(PyDict_GetItem(states[at], PyTuple_GET_ITEM(names, name))) : NULL;
            Py_XDECREF(states[at]);
        }
        for (int at = 0; at < count * each; at++)
            if (values[at] && PyDict_Check(values[at])) prefetch_table(values[at], 2);
        for (int at = 0; at < count * each; at++) {
            bool is_table = values[at] && PyDict_Check(values[at]);
            hash = mixed(hash, (uintptr_t)(is_table || !values[at] ? Py_None : values[at]));
            for (Py_ssize_t next = 0; items && is_table && PyDict_Next(values[at], &next, NULL, &item);) {
                hash = mixed(hash, (uintptr_t)item);
                if (at % each == 0 && item != Py_None) append_or_clear(&items, Py_NewRef(item));
            }
            Py_XDECREF(values[at]);
        }
    }
    return items ? Py_BuildValue("KN", (unsigned long long)hash, items) : NULL;
}

/* ---- Probe and MethodProbe ---- */

typedef struct {
    PyObject_HEAD
    Timer *timer;
    PyObject *target, *cost, *subject;
    PyObject *slot; /* a MethodProbe's */
} Probe;
typedef Probe MethodProbe;

static int apply_cost(Probe *self, Call *call, PyObject *subject, PyObject *args, PyObject *kwargs,
                      PyObject *result) {
    PyObject *costed;
    if (Py_IS_TYPE(self->cost, &ByShapesType)) {
        costed = cost_by_shapes((ByShapes *)self->cost, subject, args, kwargs, result);
    } else {
        PyObject *named = kwargs ? Py_NewRef(kwargs) : PyDict_New();
        costed = named ? PyObject_CallFunctionObjArgs(self->cost, subject, args, named, result, NULL) : NULL;
        Py_XDECREF(named);
    }
    if (!costed) return step_aside();
    if (PyObject_TypeCheck(costed, &TimerType)) {
        memcpy(call->cost, ((Timer *)costed)->cost, sizeof call->cost);
        Py_SETREF(call->timer, (Timer *)Py_NewRef(costed));
    }
    Py_DECREF(costed);
    return 0;
}

static PyObject *time_call(Probe *self, int64_t probe_ns, PyObject *target, PyObject *subject,
                           PyObject *args, PyObject *kwargs) {
    Lane *lane = get_lane();
    Call *call = NULL;
    if (lane && lane->depth && lane->stack[lane->depth - 1]->weight > 0) call = push(lane, self->timer);
    if (!call) {
        Py_XDECREF(lane);
        if (PyErr_Occurred() && step_aside() < 0) return NULL;
        return PyObject_Call(target, args, kwargs);
    }
    call->automatic = 1;
    call->start_ns = now();
    PyObject *result = PyObject_Call(target, args, kwargs), *type = NULL, *value, *traceback;
    if (!result) PyErr_Fetch(&type, &value, &traceback);
    int64_t end_ns = now();
    if (result && self->cost != Py_None && apply_cost(self, call, subject, args, kwargs, result) < 0) {
        Py_CLEAR(result);
        PyErr_Fetch(&type, &value, &traceback);
    }
    PyObject *ended = pop(lane, call, end_ns, probe_ns);
    if (!ended && step_aside() < 0) Py_CLEAR(result);
    Py_XDECREF(ended);
    Py_DECREF(call);
    Py_DECREF(lane);
    if (type) PyErr_Restore(type, value, traceback);
    return result;
}

static PyObject *Probe_call(Probe *self, PyObject *args, PyObject *kwargs) {
    return time_call(self, now(), self->target, self->subject, args, kwargs);
}

static PyObject *MethodProbe_call(Probe *self, PyObject *args, PyObject *kwargs) {
    /* Each probe is cold, so these waits had better overlap. */
    __builtin_prefetch(self->timer), __builtin_prefetch(self->subject), __builtin_prefetch(self->cost);
    int64_t probe_ns = now();
    PyObject *owner = self_at(false), *result = NULL;
    bool is_own = owner != Py_None && owner == ((PyWeakReference *)self->subject)->wr_object;
    if (!is_own) {
        PyObject *held = PyObject_GetAttr(owner, self->slot);
        if (!held) PyErr_Clear();
        if ((is_own = held != (PyObject *)self)) Py_SETREF(owner, PyObject_CallNoArgs(self->subject));
        Py_XDECREF(held);
    }
    PyObject *target = !owner ? NULL : PyUnicode_CheckExact(self->target)
                                           ? PyObject_GetAttr(owner, self->target)
                                           : PyObject_CallOneArg(self->target, owner);
    if (target)
        result = is_own ? time_call(self, probe_ns, target, owner, args, kwargs)
                        : PyObject_Call(target, args, kwargs);
    Py_XDECREF(target);
    Py_XDECREF(owner);
    return result;
}

static PyObject *module_swap_probes(PyObject *UNUSED(module), PyObject *args) {
    PyObject *probes, *others;
    int is_placing;
    if (!PyArg_ParseTuple(args, "O!p", &PyTuple_Type, &probes, &is_placing) || !(others = PyList_New(0)))
        return NULL;
    for (Py_ssize_t from = 0; others && from < PyTuple_GET_SIZE(probes); from += MODULES_AT_ONCE) {
        int count = (int)Py_MIN(MODULES_AT_ONCE, PyTuple_GET_SIZE(probes) - from);
        Probe **some = (Probe **)&PyTuple_GET_ITEM(probes, from);
        PyObject *owners[MODULES_AT_ONCE], *states[MODULES_AT_ONCE];
        for (int at = 0; at < count; at++)
            owners[at] = Py_TYPE(some[at])->tp_call == (ternaryfunc)MethodProbe_call ? some[at]->subject : Py_None;
        if (!states_of(owners, count, states)) Py_CLEAR(others);
        for (int at = 0; at < count; at++) {
            if (!states[at]) continue;
            PyObject *held[] = {(PyObject *)some[at], Py_None};
            if (others && PyDict_GetItem(states[at], some[at]->slot) != held[is_placing])
                append_or_clear(&others, PyLong_FromSsize_t(from + at));
            else if (others && PyDict_SetItem(states[at], some[at]->slot, held[!is_placing]) < 0)
                Py_CLEAR(others);
            Py_DECREF(states[at]);
        }
    }
    return others;
}

/* ---- Relays: calls of a class's instances, sent to a probe with no Python ---- */

static struct { PyObject *variable, *key, *original; } relaying;

static PyObject *relay(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *table, *target = NULL;
    if (PyContextVar_Get(relaying.variable, Py_None, &table) < 0) return NULL;
    PyObject *key = PyDict_CheckExact(table) ? PyObject_GetAttr(self, relaying.key) : NULL;
    if (key) target = Py_XNewRef(PyDict_GetItemWithError(table, key));
    Py_XDECREF(key);
    Py_DECREF(table);
    if (!target && !PyErr_Occurred()) target = PyObject_GetAttr(self, relaying.original);
    PyObject *result = target ? PyObject_Call(target, args, kwargs) : NULL;
    Py_XDECREF(target);
    return result;
}

static PyObject *module_relay_calls(PyObject *UNUSED(module), PyObject *args) {
    PyObject *type, *variable, *key, *original;
    if (!PyArg_ParseTuple(args, "O!O!UU", &PyType_Type, &type, &PyContextVar_Type, &variable, &key,
                          &original)) return NULL;
    relaying.variable = Py_NewRef(variable), relaying.key = Py_NewRef(key);
    relaying.original = Py_NewRef(original);
    ((PyTypeObject *)type)->tp_call = relay;
    Py_RETURN_NONE;
}

static PyObject *Probe_new(PyTypeObject *type, PyObject *args, PyObject *UNUSED(kwargs)) {
    PyObject *timer, *target, *cost, *subject, *slot = NULL;
    bool is_method = type->tp_call == (ternaryfunc)MethodProbe_call;
    if (!PyArg_ParseTuple(args, is_method ? "O!OOOU" : "O!OOO", &TimerType, &timer, &target, &cost,
                          &subject, &slot)) return NULL;
    if (is_method && !PyWeakref_CheckRef(subject))
        return PyErr_Format(PyExc_TypeError, "a MethodProbe takes a weak reference");
    Probe *self = (Probe *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->timer = (Timer *)Py_NewRef(timer);
    self->target = Py_NewRef(target);
    self->cost = Py_NewRef(cost);
    self->subject = Py_NewRef(subject);
    self->slot = Py_XNewRef(slot);
    return (PyObject *)self;
}

static int Probe_traverse(Probe *self, visitproc visit, void *arg) {
    Py_VISIT(self->target);
    Py_VISIT(self->cost);
    Py_VISIT(self->subject);
    return 0;
}

static void Probe_dealloc(Probe *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->timer);
    Py_XDECREF(self->target);
    Py_XDECREF(self->cost);
    Py_XDECREF(self->subject);
    Py_XDECREF(self->slot);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *Probe_reduce(PyObject *UNUSED(self), PyObject *UNUSED(ignored)) {
    return Py_BuildValue("O()", Py_TYPE(Py_None));
}

#define PROBE_TYPE(name)                                                                      \
    {TYPE(name, Py_TPFLAGS_HAVE_GC), .tp_new = Probe_new, .tp_call = (ternaryfunc)name##_call, \
     .tp_traverse = (traverseproc)Probe_traverse, .tp_dealloc = (destructor)Probe_dealloc,     \
     .tp_methods = (PyMethodDef[]){METHOD("__reduce__", Probe_reduce, METH_NOARGS), {0}}}
static PyTypeObject ProbeType = PROBE_TYPE(Probe), MethodProbeType = PROBE_TYPE(MethodProbe);
