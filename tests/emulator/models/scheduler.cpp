// Runs a grid, a cluster at a time. A thread runs until it must wait. When none can run, one awaited load or arrival
// lands; when there is none of those, one stalled thread goes on; and when there is none of those it is a deadlock.
#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

Context scheduler;
std::deque<Thread*> ready, stalled;
std::string* stack_request;  // when set, a resumed thread only writes down where it is

void check_launch() {
  const Kernel& kernel = *grid.kernel;
  if (kernel.argument_bytes != grid.argument_bytes)
    fault("the kernel's arguments take %d bytes, but the record has %lld", kernel.argument_bytes, grid.argument_bytes);
  if (grid.threads < 1 || grid.threads > std::min(kernel.most_threads, 1024))
    fault("%lld threads in a block, with launch bounds of %d", grid.threads, kernel.most_threads);
  if (grid.blocks < 1 || grid.blocks > INT32_MAX || grid.blocks % kernel.cluster_blocks)
    fault("a grid of %lld blocks, in clusters of %d", grid.blocks, kernel.cluster_blocks);
}

void run_thread() {
  grid.kernel->run(grid.arguments);
  if (!self->copies.empty()) fault("exit with asynchronous copies pending");
  if (!self->stores.empty()) fault("exit with TMA stores pending, whose source may be gone before they read it");
  if (self->products_issued && self->products_issued > own_warpgroup().products_done) fault("exit with wgmma pending");
  self->exited = true;
  switch_context(self->context, scheduler);
}

void resume(Thread& thread) {
  if (!thread.stack) prepare_context(thread.context, thread.stack = take_stack(), run_thread);
  self = &thread;
  switch_context(scheduler, thread.context);
  self = nullptr;
  if (!thread.exited) return;
  give_back_stack(thread.stack);
  leave_cluster();
  if (--thread.block->running == 0) check_barriers_at_exit(*thread.block);
}

void start_block(Block& block, u32 index, u32 rank) {
  const int threads = grid.threads, lanes = grid.lanes;
  block.index = index;
  block.rank = rank;
  block.running = threads;
  block.threads.clear();
  for (int i = 0; i < threads; ++i) block.threads.push_back({&block, i});
  block.meeting = {threads};
  block.warps.clear();
  for (int first = 0; first < threads; first += lanes) block.warps.push_back({std::min(lanes, threads - first)});
  block.warpgroups.assign((threads + WARPGROUP - 1) / WARPGROUP, {{WARPGROUP}});
  block.barriers.clear();
  reset_shared_memory(block);
  // Odd blocks run backwards, so that no order of the threads can hide a missing barrier.
  for (int i = 0; i < threads; ++i) ready.push_back(&block.threads[index % 2 ? threads - 1 - i : i]);
}

std::string describe_state(Thread& thread) {
  if (thread.exited) return "exited";
  std::string state = text("waiting in %s", thread.waits_in);
  if (thread.waits_for) state += " for " + describe(*thread.waits_for);
  stack_request = &state;
  resume(thread);
  stack_request = nullptr;
  return state;
}

[[noreturn]] void report_deadlock() {
  std::string report = "deadlock";
  for (Block& block : cluster.blocks) {
    std::vector<std::string> states;
    for (Thread& thread : block.threads) states.push_back(describe_state(thread));
    for (size_t first = 0, end = 0; first < states.size(); first = end) {
      while (end < states.size() && states[end] == states[first]) ++end;
      report += text("\n  block %u, threads %zu to %zu: ", block.index, first, end - 1) + states[first];
    }
  }
  abandon_launch(report);
}

void run_cluster(u32 first_block) {
  cluster.meeting = {int(cluster.blocks.size() * grid.threads)};
  for (u32 rank = 0; rank < cluster.blocks.size(); ++rank) start_block(cluster.blocks[rank], first_block + rank, rank);
  while (cluster.meeting.expected) {
    if (ready.empty() && deliver_awaited_signal()) continue;
    std::deque<Thread*>& queue = ready.empty() ? stalled : ready;
    if (queue.empty()) report_deadlock();
    Thread& thread = *queue.front();
    queue.pop_front();
    resume(thread);
  }
}

void run_grid() {
  // A fault may have left anything behind.
  self = nullptr;
  stack_request = nullptr;
  ready.clear();
  stalled.clear();
  give_back_all_stacks();

  check_launch();
  cluster.blocks.resize(grid.kernel->cluster_blocks);
  lay_out_memory();
  for (i64 block = 0; block < grid.blocks; block += cluster.blocks.size()) run_cluster(block);
}

}  // namespace

void suspend(const char* call) {
  self->waits_in = call;
  switch_context(self->context, scheduler);
  if (!stack_request) return;
  *stack_request += call_stack();
  switch_context(self->context, scheduler);
}

void wake(std::vector<Thread*>& threads) {
  for (Thread* thread : threads) ready.push_back(thread);
  threads.clear();
}

void stall() {
  stalled.push_back(self);
  suspend("a stall");
}

Index thread_index() { return {u32(self->index), 0, 0}; }
Index block_index() { return {self->block->index, 0, 0}; }
Index block_size() { return {u32(grid.threads), 1, 1}; }
Index grid_size() { return {u32(grid.blocks), 1, 1}; }

// Returns the message of the fault, or null.
extern "C" __attribute__((visibility("default"))) const char* emulator_launch(const Grid* launched) {
  grid = *launched;
  return catch_faults(run_grid);
}

}  // namespace emulator
