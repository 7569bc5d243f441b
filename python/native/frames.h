// Reads the calling thread's Python frames without the GIL, as faulthandler does. They cannot
// change while their thread is inside a call to us. Taking the GIL would cost more than a small
// operator, and could wait for milliseconds. Nothing here makes an object, or changes a reference
// count.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string>
#include <string_view>

#define TALLY_READS_FRAMES (PY_VERSION_HEX < 0x030F0000)

#if TALLY_READS_FRAMES
#if PY_VERSION_HEX < 0x030B0000
#include <frameobject.h>
#else
#define Py_BUILD_CORE 1
#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE
#endif

namespace tally::python {

#if PY_VERSION_HEX < 0x030B0000
using RawFrame = PyFrameObject;

inline RawFrame* innermost_frame(const PyThreadState& thread) {
  return thread.frame;
}
inline RawFrame* caller_of(const RawFrame& frame) {
  return frame.f_back;
}
inline PyCodeObject* code_of(RawFrame& frame) {
  return frame.f_code;
}
inline int offset_in_code(RawFrame& frame) {
  return 2 * frame.f_lasti;
}
inline std::uintptr_t position_of(const RawFrame& frame) {
  return reinterpret_cast<std::uintptr_t>(frame.f_code) +
         (std::uintptr_t{static_cast<unsigned>(frame.f_lasti)} << 44);
}
inline Py_ssize_t count_of_variables(const PyCodeObject& code) {
  return code.co_nlocals + PyTuple_GET_SIZE(code.co_cellvars) + PyTuple_GET_SIZE(code.co_freevars);
}
inline PyObject* variable_at(const RawFrame& frame, Py_ssize_t at) {
  return frame.f_localsplus[at];
}
inline PyObject* name_of_variable(const PyCodeObject& code, Py_ssize_t at) {
  if (at < code.co_nlocals) return PyTuple_GET_ITEM(code.co_varnames, at);
  at -= code.co_nlocals;
  const Py_ssize_t cells = PyTuple_GET_SIZE(code.co_cellvars);
  return at < cells ? PyTuple_GET_ITEM(code.co_cellvars, at)
                    : PyTuple_GET_ITEM(code.co_freevars, at - cells);
}
#else
using RawFrame = _PyInterpreterFrame;

inline RawFrame* innermost_frame(const PyThreadState& thread) {
#if PY_VERSION_HEX < 0x030D0000
  return thread.cframe->current_frame;
#else
  return thread.current_frame;
#endif
}
inline RawFrame* caller_of(const RawFrame& frame) {
  return frame.previous;
}
/// Null for a frame of the interpreter's own.
inline PyCodeObject* code_of(RawFrame& frame) {
  if (_PyFrame_IsIncomplete(&frame)) return nullptr;
#if PY_VERSION_HEX < 0x030D0000
  return frame.f_code;
#else
  return _PyFrame_GetCode(&frame);
#endif
}
inline int offset_in_code(RawFrame& frame) {
  return 2 * _PyInterpreterFrame_LASTI((&frame));
}
/// Stands for the code and the place in it, and reads only the frame.
inline std::uintptr_t position_of(const RawFrame& frame) {
#if PY_VERSION_HEX < 0x030D0000
  return reinterpret_cast<std::uintptr_t>(frame.prev_instr);
#else
  return reinterpret_cast<std::uintptr_t>(frame.instr_ptr);
#endif
}
inline Py_ssize_t count_of_variables(const PyCodeObject& code) {
  return code.co_nlocalsplus;
}
inline PyObject* name_of_variable(const PyCodeObject& code, Py_ssize_t at) {
  return PyTuple_GET_ITEM(code.co_localsplusnames, at);
}
/// The arguments come first. Null if it has no value.
inline PyObject* variable_at(const RawFrame& frame, Py_ssize_t at) {
#if PY_VERSION_HEX < 0x030E0000
  return frame.localsplus[at];
#else
  return PyStackRef_AsPyObjectBorrow(frame.localsplus[at]);
#endif
}
#endif

/// A surrogate, which a file's name may hold, becomes U+FFFD.
inline std::u32string letters_of(PyObject* text) {
  std::u32string letters;
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); ++i) {
    const Py_UCS4 letter = PyUnicode_READ_CHAR(text, i);
    letters += Py_UNICODE_IS_SURROGATE(letter) ? U'\uFFFD' : static_cast<char32_t>(letter);
  }
  return letters;
}

}  // namespace tally::python
#endif
