// A stack of its own for each emulated thread. Switching makes no system call, since a test switches millions of times.
#pragma once

#include <ucontext.h>

#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
inline void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
inline void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

#define FIBER_SWITCH __attribute__((noinline, no_sanitize("address", "undefined")))

class Fiber {
 public:
  // `body` must never return.
  explicit Fiber(void (*body)()) : body_(body), stack_(new char[kStackBytes]) {}

  // Runs the fiber until it yields.
  FIBER_SWITCH void resume() {
    running_ = this;
    __sanitizer_start_switch_fiber(nullptr, stack_.get(), kStackBytes);
    if (!__builtin_setjmp(host_place_)) started_ ? jump(place_) : start();
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  }

  FIBER_SWITCH static void yield() {
    __sanitizer_start_switch_fiber(nullptr, host_stack_, host_stack_bytes_);
    if (!__builtin_setjmp(running_->place_)) jump(host_place_);
    __sanitizer_finish_switch_fiber(nullptr, &host_stack_, &host_stack_bytes_);
  }

 private:
  static constexpr size_t kStackBytes = 65 << 10;  // not a power of two, at which all stacks would share cache sets

  FIBER_SWITCH static void jump(void** place) { __builtin_longjmp(place, 1); }

  FIBER_SWITCH void start() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stack_.get();
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, enter, 0);
    started_ = true;
    setcontext(&context);
  }

  FIBER_SWITCH static void enter() {
    __sanitizer_finish_switch_fiber(nullptr, &host_stack_, &host_stack_bytes_);
    running_->body_();
  }

  void (*body_)();
  std::unique_ptr<char[]> stack_;
  void* place_[5];
  bool started_ = false;

  static inline Fiber* running_;
  static inline void* host_place_[5];
  static inline const void* host_stack_;
  static inline size_t host_stack_bytes_;
};
