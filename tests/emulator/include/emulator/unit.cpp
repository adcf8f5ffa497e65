// The translation unit of one kernel: kernel.cu, whose entry point is CK_ENTRY, and its description for the models.
// The prelude is platform.h and the kernel's headers, which g++ precompiles once for all of its configs.
#include "generated/prelude.h"

namespace {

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
