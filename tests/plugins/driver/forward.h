// What the generated stand-ins for CUDA's libraries are made of; see libraries.py.
#include <dlfcn.h>
#include <stdint.h>

int Py_IsInitialized(void);
int PyGILState_Ensure(void);
void PyGILState_Release(int);
void* PyImport_ImportModule(const char*);
void* PyObject_CallMethod(void*, const char*, const char*, ...);
long PyLong_AsLong(void*);
void PyErr_Print(void);

typedef uint64_t Word;

#define SUCCEED(name) \
  Word name(void) { return 0; }

// To stand_in.py, in the Python process that loaded the library. Every argument of these functions is an integer or a
// pointer, and reading more than were passed is harmless. A static destructor may call after Python has ended.
#define FORWARD(name)                                                                                          \
  int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k, Word l) {   \
    if (!Py_IsInitialized()) return 0;                                                                         \
    const int state = PyGILState_Ensure();                                                                     \
    void* module = PyImport_ImportModule("tests.plugins.driver.stand_in");                                     \
    void* result = 0;                                                                                          \
    if (module) result = PyObject_CallMethod(module, "call", "sKKKKKKKKKKKK", #name, a, b, c, d, e, f, g, h, i, j, k, l); \
    const int status = result ? PyLong_AsLong(result) : (PyErr_Print(), 999);                                  \
    PyGILState_Release(state);                                                                                 \
    return status;                                                                                             \
  }

#define LOOK_UP_IN(library)                                                 \
  int cuGetProcAddress_v2(const char* name, void** function) {              \
    *function = dlsym(dlopen(library, RTLD_NOW | RTLD_NOLOAD), name);       \
    return 0;                                                               \
  }
