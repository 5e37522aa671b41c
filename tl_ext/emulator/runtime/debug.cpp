// What a kernel prints and asserts.
#include <cstdarg>
#include <cstdio>

#include "checks.h"

namespace emu {

int print(const char* format, ...) {
  if (checking) return 0;
  va_list arguments;
  va_start(arguments, format);
  const int count = vprintf(format, arguments);
  va_end(arguments);
  return count;
}

void trap(const char* message) {
  fail("its assertion fails%s%s%s", checking ? text(" at line %d", now().line).c_str() : "", *message ? ": " : "",
       message);
}

}  // namespace emu
