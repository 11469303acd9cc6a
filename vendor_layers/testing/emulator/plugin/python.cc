#include "python.h"

#include <cstring>

#include "plugin.h"
#include "redirect.h"

// Python's stable ABI, declared here so that the build needs no Python headers.
extern "C" {
struct PyObject;
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
PyObject* PyImport_ImportModule(const char*);
PyObject* PyObject_GetAttrString(PyObject*, const char*);
PyObject* PyObject_CallObject(PyObject*, PyObject*);
PyObject* PyTuple_New(long);
int PyTuple_SetItem(PyObject*, long, PyObject*);
PyObject* PyUnicode_FromString(const char*);
const char* PyUnicode_AsUTF8AndSize(PyObject*, long*);
void Py_DecRef(PyObject*);
void PyErr_Fetch(PyObject**, PyObject**, PyObject**);
void PyErr_Restore(PyObject*, PyObject*, PyObject*);
void PyErr_SetString(PyObject*, const char*);
void PyErr_Print();
extern PyObject _Py_NoneStruct;
}

namespace emulator {
namespace {

constexpr const char* kRaised = "a callback of the emulator raised an exception.";

struct Exception {
  PyObject *type, *value, *traceback;
};
thread_local Exception in_flight{};
PyObject* runtime = nullptr;

struct InterpreterLock {
  int state = PyGILState_Ensure();
  ~InterpreterLock() { PyGILState_Release(state); }
};

// Paddle would turn a FallbackError or a KeyboardInterrupt that crosses its C++ into a RuntimeError.
void SetError(PyObject* type, const char* message) {
  if (!in_flight.type || !std::strstr(message, kRaised)) return PyErr_SetString(type, message);
  PyErr_Restore(in_flight.type, in_flight.value, in_flight.traceback);
  in_flight = {};
}

}  // namespace

void StartPython() {
  {
    const InterpreterLock lock;
    runtime = PyImport_ImportModule("vendor_layers.testing.emulator.runtime");
    if (!runtime) PyErr_Print();
  }
  if (!runtime) Fail("this Python cannot import vendor_layers. Install it in this environment.");
  Redirect("PyErr_SetString", reinterpret_cast<void*>(&SetError));
  CallPython("start");
}

std::string CallPython(const char* function, const std::vector<std::string>& arguments) {
  if (!Py_IsInitialized()) return "";
  const InterpreterLock lock;
  PyObject* tuple = PyTuple_New(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    PyTuple_SetItem(tuple, i, PyUnicode_FromString(arguments[i].c_str()));
  }
  PyObject* callable = PyObject_GetAttrString(runtime, function);
  PyObject* result = callable ? PyObject_CallObject(callable, tuple) : nullptr;
  if (!result) PyErr_Fetch(&in_flight.type, &in_flight.value, &in_flight.traceback);
  const bool is_text = result && result != &_Py_NoneStruct;
  const std::string text = is_text ? PyUnicode_AsUTF8AndSize(result, nullptr) : "";
  for (PyObject* object : {tuple, callable, result}) Py_DecRef(object);
  if (!result) Fail(kRaised);
  return text;
}

}  // namespace emulator
