/* Two shortcuts past the interpreter, whose own work would be most of a timer's overhead.
 * Neither changes what a timer does. */

/* ---- `with` binds __enter__ and __exit__ afresh; a stock bound method is slow to make ---- */

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *timer;
} Bound;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *unbound;
} Binder;

static PyObject *Bound_enter(PyObject *self, PyObject *const *UNUSED(args),
                             size_t UNUSED(count), PyObject *UNUSED(names)) {
    return Timer_enter((Timer *)((Bound *)self)->timer, NULL);
}

static PyObject *Bound_exit(PyObject *self, PyObject *const *UNUSED(args),
                            size_t UNUSED(count), PyObject *UNUSED(names)) {
    return Timer_exit(((Bound *)self)->timer, NULL, 0);
}

static struct spares spare_bounds;

static void Bound_dealloc(Bound *self) {
    Py_DECREF(self->timer);
    free_object(self, &spare_bounds);
}

static PyTypeObject BoundType = {
    TYPE(Bound, Py_TPFLAGS_HAVE_VECTORCALL), .tp_dealloc = (destructor)Bound_dealloc,
    .tp_vectorcall_offset = offsetof(Bound, call), .tp_call = PyVectorcall_Call};

static PyObject *Binder_get(Binder *self, PyObject *timer, PyObject *UNUSED(type)) {
    if (!timer || !(Py_TYPE(timer)->tp_base == &TimerType || PyObject_TypeCheck(timer, &TimerType)))
        return Py_NewRef(self->unbound);
    Bound *bound = new_object(&BoundType, &spare_bounds);
    if (bound) bound->call = self->call, bound->timer = Py_NewRef(timer);
    return (PyObject *)bound;
}

static PyTypeObject BinderType = {TYPE(Binder, 0), .tp_descr_get = (descrgetfunc)Binder_get};

static int bind_quickly(const char *name, vectorcallfunc call) {
    Binder *binder = PyObject_New(Binder, &BinderType);
    if (!binder) return -1;
    binder->call = call;
    binder->unbound = Py_NewRef(PyDict_GetItemString(TimerType.tp_dict, name));
    int status = PyDict_SetItemString(TimerType.tp_dict, name, (PyObject *)binder);
    Py_DECREF(binder);
    PyType_Modified(&TimerType);
    return status;
}

/* ---- Remembering: `brick(name, ...)` for labels that Python has checked before ---- */

enum { MAX_REMEMBERED = 2048 };
static PyObject *cost_keywords[COSTS];

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *make_timer, *timers, *dict;
} Remembering;

/* Sorts the keywords into costs and a key: the name, then each other keyword and its value. */
static PyObject *split_keywords(PyObject *const *args, PyObject *names, PyObject **costs) {
    PyObject *key = Py_NewRef(args[0]);
    for (Py_ssize_t at = 0; key && names && at < PyTuple_GET_SIZE(names); at++) {
        PyObject *name = PyTuple_GET_ITEM(names, at), *value = args[1 + at];
        int which = 0;
        while (which < COSTS && name != cost_keywords[which]) which++;
        if (which < COSTS) costs[which] = value;
        else Py_SETREF(key, PyTuple_Pack(3, key, name, value));
    }
    return key;
}

static PyObject *with_costs(Timer *like, PyObject **costs) {
    Timer *timer = (Timer *)Py_TYPE(like)->tp_alloc(Py_TYPE(like), 0);
    if (!timer) return NULL;
    timer->site = Py_NewRef(like->site);
    timer->origin = Py_NewRef(like->origin);
    timer->kind = like->kind;
    for (int which = 0; timer && which < COSTS; which++)
        if (parse_cost(costs[which], which, &timer->cost[which]) < 0) Py_CLEAR(timer);
    return (PyObject *)timer;
}

static PyObject *Remembering_call(Remembering *self, PyObject *const *args, size_t count,
                                  PyObject *names) {
    if (PyVectorcall_NARGS(count) != 1 || !PyUnicode_CheckExact(args[0]))
        return PyObject_Vectorcall(self->make_timer, args, count, names);
    /* A keyword built at run time is not found by identity, and its cost would be lost. */
    for (Py_ssize_t at = 0; names && at < PyTuple_GET_SIZE(names); at++)
        if (!PyUnicode_CHECK_INTERNED(PyTuple_GET_ITEM(names, at)))
            return PyObject_Vectorcall(self->make_timer, args, count, names);
    PyObject *costs[COSTS] = {Py_None, Py_None, Py_None, Py_None, Py_None};
    PyObject *key = split_keywords(args, names, costs), *timer;
    if (!key) return NULL;
    PyObject *like = Py_XNewRef(PyDict_GetItemWithError(self->timers, key));
    if (like) {
        timer = with_costs((Timer *)like, costs);
        Py_DECREF(like);
    } else if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError)) {
        timer = NULL;
    } else {
        PyErr_Clear(); /* a label that cannot be hashed: Python says what is wrong */
        timer = PyObject_Vectorcall(self->make_timer, args, count, names);
        if (PyDict_GET_SIZE(self->timers) >= MAX_REMEMBERED) PyDict_Clear(self->timers);
        if (timer && PyObject_TypeCheck(timer, &TimerType) &&
            PyDict_SetItem(self->timers, key, timer) < 0) Py_CLEAR(timer);
    }
    Py_DECREF(key);
    return timer;
}

/* It decorates a module's function, so it is never freed. */
static PyObject *Remembering_new(PyTypeObject *type, PyObject *args, PyObject *UNUSED(kwargs)) {
    PyObject *make_timer, *functools;
    if (!PyArg_ParseTuple(args, "O", &make_timer)) return NULL;
    Remembering *self = (Remembering *)type->tp_alloc(type, 0);
    if (!self || !(self->timers = PyDict_New())) return NULL;
    self->call = (vectorcallfunc)Remembering_call;
    self->make_timer = Py_NewRef(make_timer);
    if (!(functools = PyImport_ImportModule("functools"))) return NULL;
    PyObject *wrapped = PyObject_CallMethod(functools, "update_wrapper", "OO", self, make_timer);
    Py_DECREF(functools);
    return wrapped;
}

static PyObject *Remembering_reduce(PyObject *self, PyObject *UNUSED(ignored)) {
    return PyObject_GetAttrString(self, "__qualname__");
}

static PyTypeObject RememberingType = {
    TYPE(Remembering, Py_TPFLAGS_HAVE_VECTORCALL), .tp_new = Remembering_new,
    .tp_vectorcall_offset = offsetof(Remembering, call), .tp_call = PyVectorcall_Call,
    .tp_dictoffset = offsetof(Remembering, dict),
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}},
    .tp_methods = (PyMethodDef[]){METHOD("__reduce__", Remembering_reduce, METH_NOARGS), {0}}};

static int add_shortcuts(void) {
    for (int which = 0; which < COSTS; which++)
        if (!(cost_keywords[which] = PyUnicode_InternFromString(SUM_NAMES[which]))) return -1;
    return bind_quickly("__enter__", Bound_enter) < 0 ? -1 : bind_quickly("__exit__", Bound_exit);
}
