// The translation unit of one kernel: kernel.cu, whose entry point is CK_ENTRY, and its description for the models.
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

#include "kernel.cu"

template <class Arguments>
Arguments parameter_of(void (*)(Arguments));

using EntryParameter = decltype(parameter_of(CK_ENTRY));

void run_entry(const void* arguments) { CK_ENTRY(*static_cast<const EntryParameter*>(arguments)); }

}  // namespace

// The linker's marks in this shared object.
#pragma GCC visibility push(hidden)
extern "C" const char __ehdr_start[], _DYNAMIC[], __bss_start[], _end[];
#pragma GCC visibility pop

extern "C" const emulator::Kernel emulated_kernel = {run_entry,
                                                     sizeof(EntryParameter),
                                                     declared_threads,
                                                     declared_least_blocks,
                                                     declared_cluster<>,
                                                     __ehdr_start,
                                                     _DYNAMIC,
                                                     __bss_start,
                                                     _end};
