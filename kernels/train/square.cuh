// Products of 64 x 64 squares by a block of four warps: with wgmma on Hopper, and with mma.sync elsewhere.
// A square in shared memory has rows of 128 bytes, swizzled as the TMA would. Each warp holds 16 rows of a result.
#pragma once

#include "vector.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "../hopper/wgmma.cuh"
#endif

namespace train {

constexpr u32 kSide = 64, kSquareBytes = kSide * 128, kSquareThreads = 128;

// Sum i lies in the row row_of(i) and the column column_of(i). Neighbours in a row pack into one word of an operand.
using Sums = float[32];
using Operand = u32[16];

DEVICE u32 row_of(int i) { return threadIdx.x / 32 * 16 + lane_id() / 4 + i / 2 % 2 * 8; }
DEVICE u32 column_of(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }
DEVICE u32 chunk_at(u32 square, u32 row, u32 chunk) { return square + row * 128 + (chunk ^ row % 8) * 16; }

template <class T> DEVICE void pack_operand(Operand& out, const Sums& sums) {
    UNROLL for (int i = 0; i < 16; ++i) out[i] = pack<T>(sums[2 * i], sums[2 * i + 1]);
}

DEVICE void copy_async(u32 to, u64 from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void fetch_square(u32 square, u64 from, u32 pitch_bytes) {
    const u32 row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    UNROLL for (u32 i = 0; i < kSide; i += 16) copy_async(chunk_at(square, row, chunk) + i * 128, from + (row + i) * pitch_bytes + chunk * 16);
}

// Also waits until every warp is done with what it fetched before.
DEVICE void await_squares() {
    asm volatile("cp.async.wait_all;" ::: "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// Goes through a square that no product uses any more, so that whole rows are written.
template <class T> DEVICE void store_square(u64 to, u32 pitch_bytes, u32 square, const Sums& sums) {
    UNROLL for (int i = 0; i < 32; i += 2)
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(chunk_at(square, row_of(i), i / 4) + lane_id() % 4 * 4), "r"(pack<T>(sums[i], sums[i + 1])) : "memory");
    __syncwarp();
    UNROLL for (u32 i = 0; i < 16; i += 4) {
        const u32 row = threadIdx.x / 32 * 16 + i + lane_id() / 8, chunk = lane_id() % 8;
        uint4 words;
        asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "r"(chunk_at(square, row, chunk)) : "memory");
        *reinterpret_cast<uint4*>(to + row * pitch_bytes + chunk * 16) = words;
    }
}

#define WITH_TYPE(T, instruction) \
    if constexpr (__is_same(T, Fp16)) instruction("f16.f16"); else instruction("bf16.bf16")

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define SQUARE_PRODUCT(types) \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define FROM_SQUARES(types)                                                                   \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %34, 0;" SQUARE_PRODUCT(types) "%32, %33, p, 1, 1, 0, 0; }" \
                 : SUMS_16("+f", 0), SUMS_16("+f", 16)                                        \
                 : "l"(hopper::operand_descriptor(a) + 2 * k), "l"(hopper::operand_descriptor(b) + 2 * k), "r"(k))
#define FROM_OPERAND(types)                                                                   \
    asm volatile(SQUARE_PRODUCT(types) "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"               \
                 : SUMS_16("+f", 0), SUMS_16("+f", 16)                                        \
                 : "r"(a[4 * k]), "r"(a[4 * k + 1]), "r"(a[4 * k + 2]), "r"(a[4 * k + 3]),    \
                   "l"(hopper::turned_descriptor(b) + hopper::kTurnedStep * k))

// d = a * transpose(b)
template <class T> DEVICE void begin_product(Sums& d, u32 a, u32 b) {
    hopper::wgmma_begin();
    UNROLL for (u32 k = 0; k < 4; ++k) { WITH_TYPE(T, FROM_SQUARES); }
    hopper::wgmma_commit();
}

// d += a * b
template <class T> DEVICE void begin_adding(Sums& d, Operand& a, u32 b) {
    UNROLL for (int i = 0; i < 32; ++i) hopper::pin(d[i]);
    UNROLL for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(a[i])::"memory");
    hopper::wgmma_begin();
    UNROLL for (u32 k = 0; k < 4; ++k) { WITH_TYPE(T, FROM_OPERAND); }
    hopper::wgmma_commit();
}

// Waits for `d`, after which kLater products were begun.
template <int kLater = 0> DEVICE void finish(Sums& d) {
    hopper::wgmma_wait<kLater>();
    UNROLL for (int i = 0; i < 32; ++i) hopper::pin(d[i]);
}

#else

#define LOAD_MATRICES(words, address, modifier)                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"  \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory")
#define WARP_PRODUCT(types)                                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(d[4 * n]), "+f"(d[4 * n + 1]), "+f"(d[4 * n + 2]), "+f"(d[4 * n + 3])                                     \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * n]), "r"(b[2 * n + 1]))

template <class T> DEVICE void add_16x16(float* d, const u32* a, const u32 (&b)[4]) {
    UNROLL for (int n = 0; n < 2; ++n) { WITH_TYPE(T, WARP_PRODUCT); }
}

template <class T> DEVICE void begin_product(Sums& d, u32 a, u32 b) {
    const u32 lane = lane_id();
    UNROLL for (int i = 0; i < 32; ++i) d[i] = 0;
    UNROLL for (u32 k = 0; k < 4; ++k) {
        u32 left[4], right[4];
        LOAD_MATRICES(left, chunk_at(a, threadIdx.x / 32 * 16 + lane % 16, 2 * k + lane / 16), "");
        UNROLL for (u32 n = 0; n < 4; ++n) {
            LOAD_MATRICES(right, chunk_at(b, 16 * n + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2), "");
            add_16x16<T>(d + 8 * n, left, right);
        }
    }
}

template <class T> DEVICE void begin_adding(Sums& d, Operand& a, u32 b) {
    UNROLL for (u32 k = 0; k < 4; ++k) {
        UNROLL for (u32 n = 0; n < 4; ++n) {
            u32 right[4];
            LOAD_MATRICES(right, chunk_at(b, 16 * k + lane_id() % 16, 2 * n + lane_id() / 16), ".trans");
            add_16x16<T>(d + 8 * n, a + 4 * k, right);
        }
    }
}

template <int kLater = 0> DEVICE void finish(Sums&) {}

#endif

} // namespace train
