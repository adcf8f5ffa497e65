// What a compiled kernel and the models know of each other. Every kernel parses it, so it includes nothing.
#pragma once

namespace emulator {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct Kernel {
  void (*run)(const void* arguments);
  int argument_bytes, most_threads, least_blocks, cluster_blocks;
  const char *image_begin, *image_end;    // code and constants
  const char *static_begin, *static_end;  // the __shared__ arrays
};

struct Index {
  u32 x, y, z;
};

enum class Format { half, bfloat, tf32, e4m3, e5m2, int8, uint8 };

struct Product {
  Format format_a, format_b;
  bool transposed_a, transposed_b, accumulate;
  int columns;
  u64 a, b;
};

#pragma GCC visibility push(default)

// scheduler.cpp
Index thread_index();
Index block_index();
Index block_size();
Index grid_size();

// numbers.cpp
float widen(Format format, u16 bits);
u16 narrow(Format format, float value);

// memory.cpp
void wait_for_earlier_kernels();
char* shared_memory();
u32 shared_address(const void* pointer);
void fence_async_proxy();

// sync.cpp
void sync_block(int line);
void sync_cluster();
void sync_warpgroup(int warpgroup);
void sync_warp();
int warp_uniform(int value);
int shuffle(int value, int lane);
bool elect_one();
void set_registers(int registers);

// copies.cpp
void copy_async(u32 target, const void* source, int bytes);
void zero_async(u32 target, int bytes);
void copy_start_async(u32 target, const void* source, int bytes);
void barrier_arrive_after_copies(u32 barrier);
void commit_copies();
void wait_for_copies(int pending);

// mma.cpp
void mma(int depth, double* d, const double* a, const double* b);
void mma(Format format, float* d, const u32* a, const u32* b);
void mma_8x8(double* d, double a, double b);
void mma_bytes(bool signed_a, bool signed_b, int* d, const u32* a, const u32* b);
bool any_in_warp(bool condition);
void load_matrices(bool transposed, u32* words, u32 row);

// mfma.cpp
void mfma(float* d, const u16* a, const u16* b, Format format);
void mfma(float* d, const float* a, const float* b);
void mfma(double* d, const double* a, const double* b);

// mbarrier.cpp
void barrier_init(u32 barrier, int arrivals);
void publish_barriers();
void barrier_arrive(u32 barrier, u32 expected_bytes);
void barrier_arrive_in(u32 barrier, u32 rank);
void store_in(u32 rank, u32 target, u32 offset, const u32* words, u32 barrier);
void barrier_wait(u32 barrier, u32 parity);

// tma.cpp
void tma_load(u32 target, const void* map, u32 barrier, const int* start, u32 mask);  // 0 for this block alone
void tma_load_im2col(u32 target, const void* map, u32 barrier, int rank, int channel, const int* pixel, int image,
                     const u16* tap);
void tma_store(const void* map, u32 source, const int* start);
void tma_store_im2col(const void* map, u32 source, int rank, int channel, const int* pixel, int image);
void tma_store_wait(int pending);

// wgmma.cpp
void wgmma_fence();
void wgmma(const Product& product, void* accumulators, const u32* a_registers);
void wgmma_commit();
void wgmma_wait(int pending);

#pragma GCC visibility pop

}  // namespace emulator
