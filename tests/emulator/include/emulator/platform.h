// What stands before a kernel's own headers.
#pragma once
#include "emulator/interface.h"

// The sanitizer fences and lists only variables with internal linkage; this gives it to __shared__ arrays in templates.
namespace {

#include "emulator/builtins.h"
#ifdef __HIP__
#include "emulator/amd.h"
#endif

// CK_CLUSTER specialises it.
template <class = void>
constexpr int declared_cluster = 1;

// The platform layer declares only dynamic shared memory. Of static arrays there is one copy, since one block runs at a
// time unless the kernel has clusters.
#define __shared__
#include "arch/base.cuh"
#undef __shared__
#define __shared__ static

}  // namespace
