// Turns a kernel's mistake into a message for Python, and leaves the process alive.
#include <execinfo.h>
#include <pthread.h>
#include <sys/time.h>

#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace emulator {
namespace {

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
sigjmp_buf escape;
std::string fault_message;
pthread_t launching_thread;
char signal_stack[256 << 10];  // a thread that has overflowed its own has no room for the handler

std::string formatted(const char* format, va_list values) {
  char buffer[1024];
  vsnprintf(buffer, sizeof buffer, format, values);
  return buffer;
}

void on_signal(int number) {
  if (!pthread_equal(pthread_self(), launching_thread)) {
    if (number == SIGVTALRM)
      pthread_kill(launching_thread, number);
    else
      signal(number, SIG_DFL);  // a crash that is not the kernel's
    return;
  }
  if (number == SIGVTALRM) fault("still running after %lld ms: an endless loop?", grid.most_milliseconds);
  if (number == SIGFPE) fault("integer division by zero, or of the lowest integer by -1");
  if (number == SIGILL || number == SIGTRAP) fault("a trap, or a failed check of an alignment or an index");
  fault("crashed (%s): a stack overflow?", strsignal(number));
}

void set_timer(i64 milliseconds) {
  const itimerval timer = {{}, {milliseconds / 1000, milliseconds % 1000 * 1000}};
  setitimer(ITIMER_VIRTUAL, &timer, nullptr);
}

}  // namespace

std::string text(const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::string result = formatted(format, values);
  va_end(values);
  return result;
}

std::string call_stack() {
  void* frames[32];
  std::string lines;
  for (int i = 0, count = backtrace(frames, std::size(frames)); i < count; ++i) {
    const char* call = static_cast<const char*>(frames[i]) - 1;
    if (call >= grid.kernel->image_begin && call < grid.kernel->image_end)
      lines += text("\n@%tx", call - grid.kernel->image_begin);
  }
  return lines;
}

void fault(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fault_message = formatted(format, values);
  va_end(values);
  if (self) fault_message += text("\n  in thread %d of block %u", self->index, self->block->index) + call_stack();
  abandon_launch(fault_message);
}

void abandon_launch(const std::string& message) {
  fault_message = message;
  siglongjmp(escape, 1);
}

const char* catch_faults(void (*work)()) {
  launching_thread = pthread_self();
  stack_t stack = {}, old_stack;
  stack.ss_sp = signal_stack;
  stack.ss_size = sizeof signal_stack;
  sigaltstack(&stack, &old_stack);
  struct sigaction action = {}, old_actions[std::size(SIGNALS)];
  action.sa_handler = on_signal;
  action.sa_flags = SA_ONSTACK | SA_RESTART;
  for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &action, &old_actions[i]);

  fault_message.clear();
  if (!sigsetjmp(escape, true)) {
    set_timer(grid.most_milliseconds);
    work();
  }

  set_timer(0);
  for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &old_actions[i], nullptr);
  sigaltstack(&old_stack, nullptr);
  return fault_message.empty() ? nullptr : fault_message.c_str();
}

}  // namespace emulator
