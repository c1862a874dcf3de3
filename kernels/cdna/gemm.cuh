// The GEMM for CDNA 2 to 4. Eight waves make a half of a tile's rows and a quarter of its columns each, so every SIMD
// has two, and one can multiply while the other waits.
// Three steps of K are under way at once: one is multiplied out of LDS, the next is written to LDS's other stage, and
// the third is on its way from memory into registers. That takes one barrier for each step.
#pragma once

#include "../gemm/tile.cuh"
#include "mfma.cuh"

namespace cdna {

constexpr u32 kThreads = 512, kBand = 8;
// The hardware deals blocks to the dies in turn, and each die has its own L2.
#ifdef __gfx90a__
constexpr u32 kDies = 1;
#else
constexpr u32 kDies = 8;
#endif

// Left alone, the compiler moves each load down to its first use, and nothing overlaps.
DEVICE void keep_order() {
    asm volatile("" ::: "memory");
    __builtin_amdgcn_sched_barrier(0);
}

template <class T> struct Math {
    using M = Mfma<T>;
    using Out = typename T::Out;
    // Of a tile's rows and of its columns. The sums take half of a wave's 256 registers, or a quarter in FP64.
    static constexpr u32 kSide = sizeof(Out) == 8 ? 128 : 256, kDown = kSide / 2 / 16, kAcross = kSide / 4 / 16;
    static constexpr u32 kStepBytes = 4 * M::kLaneBytes, kChunks = kStepBytes / 16, kStageBytes = 2 * kSide * kStepBytes;
    static constexpr u32 kPassRows = kThreads / kChunks, kPasses = 2 * kSide / kPassRows;
    static constexpr u32 kLaneChunks = M::kLaneBytes / 16, kParts = M::kLaneBytes / sizeof(typename M::Operand);

    struct Fragment {
        typename M::Operand parts[kParts];
    };

    typename M::Sums sums[kDown][kAcross] = {};
    uint4 arriving[kPasses];

    static DEVICE u32 lane() { return threadIdx.x % 64; }
    static DEVICE u32 wave_row() { return threadIdx.x / 256 * (kSide / 2); }
    static DEVICE u32 wave_column() { return threadIdx.x / 64 % 4 * (kSide / 4); }

    // A stage has the rows of A and then those of B. The swizzle spreads one chunk of neighbouring rows over the banks.
    static DEVICE u32 place(u32 row, u32 chunk) { return row * kStepBytes + (chunk ^ row * kChunks / 8 % kChunks) * 16; }

    DEVICE void fetch(const u8* a, const u8* b, u32 pitch) {
        const u32 own = threadIdx.x / kChunks * pitch + threadIdx.x % kChunks * 16;
        UNROLL for (u32 pass = 0; pass < kPasses; ++pass) {
            const u8* rows = (pass < kPasses / 2 ? a : b) + static_cast<u64>(pass % (kPasses / 2) * kPassRows) * pitch;
            arriving[pass] = *global(reinterpret_cast<const uint4*>(rows + own));
        }
    }

    DEVICE void shelve(u8* stage) const {
        u8* const own = stage + place(threadIdx.x / kChunks, threadIdx.x % kChunks);
        UNROLL for (u32 pass = 0; pass < kPasses; ++pass) *reinterpret_cast<uint4*>(own + pass * kPassRows * kStepBytes) = arriving[pass];
    }

    static DEVICE Fragment load(const u8* stage, u32 first_row) {
        uint4 chunks[kLaneChunks];
        UNROLL for (u32 i = 0; i < kLaneChunks; ++i)
            chunks[i] = *reinterpret_cast<const uint4*>(stage + first_row * kStepBytes + place(lane() % 16, lane() / 16 + 4 * i));
        return __builtin_bit_cast(Fragment, chunks);
    }

    // B goes in first, which transposes the result: a lane then holds four columns of one row, and stores them as one.
    // `meanwhile` comes once the matrix unit has work.
    template <class Meanwhile> DEVICE void multiply(const u8* stage, Meanwhile meanwhile) {
        Fragment a[2] = {load(stage, wave_row())}, b[kAcross];
        UNROLL for (u32 j = 0; j < kAcross; ++j) b[j] = load(stage, kSide + wave_column() + 16 * j);
        UNROLL for (u32 i = 0; i < kDown; ++i) {
            if (i + 1 < kDown) a[(i + 1) % 2] = load(stage, wave_row() + 16 * (i + 1));
            keep_order();
            UNROLL for (u32 part = 0; part < kParts; ++part)
                UNROLL for (u32 j = 0; j < kAcross; ++j) sums[i][j] = M::multiply(b[j].parts[part], a[i % 2].parts[part], sums[i][j]);
            keep_order();
            if (i == 0) meanwhile();
        }
    }

    DEVICE void store(TileWriter& writer) const {
        UNROLL for (u32 block = 0; block < kDown * kAcross; ++block) {
            const typename M::Sums sum = sums[block / kAcross][block % kAcross];
            const u32 row = wave_row() + block / kAcross * 16 + lane() % 16, column = wave_column() + block % kAcross * 16;
            if constexpr (sizeof(Out) == 8) {
                // FP64's instruction deals its results to the lanes one at a time.
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    const u64 bits = __double_as_longlong(sum[i]);
                    u32 words[2] = {static_cast<u32>(bits), static_cast<u32>(bits >> 32)};
                    writer.write(4 * block + i, row, 2 * (column + 4 * i + lane() / 16), words);
                }
            } else {
                u32 words[sizeof(Out)];
                pack_pair<Out>(sum[0], sum[1], words);
                pack_pair<Out>(sum[2], sum[3], words + sizeof(Out) / 2);
                writer.write(block, row, (column / 4 + lane() / 16) * sizeof(Out), words);
            }
        }
    }
};

template <class T> DEVICE void multiply_tile(Math<T>& math, const u8* a, const u8* b, u32 pitch) {
    extern __shared__ __align__(16) u8 stages[];
    constexpr u32 kStepBytes = Math<T>::kStepBytes, kStageBytes = Math<T>::kStageBytes;
    static_assert(2 * kStageBytes <= kMostSharedBytes);
    // Past the end the last step is fetched again, which keeps the loop free of branches.
    const auto fetch = [&](u32 byte) { math.fetch(a + min(byte, pitch - kStepBytes), b + min(byte, pitch - kStepBytes), pitch); };
    fetch(0);
    math.shelve(stages);
    fetch(kStepBytes);
    _Pragma("unroll 1") for (u32 byte = 0, stage = 0; byte < pitch; byte += kStepBytes, stage ^= kStageBytes) {
        __syncthreads();
        math.multiply(stages + stage, [&] {
            math.shelve(stages + (stage ^ kStageBytes));
            fetch(byte + 2 * kStepBytes);
        });
    }
}

// The grid has a block for each tile, or more.
template <class T> DEVICE void gemm(const GemmArgs& args) {
    constexpr u32 kSide = Math<T>::kSide, kOutBytes = sizeof(typename T::Out);
    const Matrices& p = args.matrices;
    const u32 rows = p.m / kSide, columns = p.n / kSide, tiles = rows * columns * p.batch;
    const u32 turn = (blockIdx.x + args.rotation) % gridDim.x;
    if (turn >= tiles) return;
    // Each die gets a run of neighbouring tiles.
    const u32 index = tiles % kDies == 0 ? turn % kDies * (tiles / kDies) + turn / kDies : turn;
    const TilePlace tile = place_tile<kBand>(index, rows, columns);
    const u64 a_row = tile.row * kSide, column = tile.column * kSide, b_row = static_cast<u64>(tile.matrix) * p.n + column;
    Math<T> math;
    multiply_tile(math, reinterpret_cast<const u8*>(p.a) + a_row * p.k_bytes,
                  reinterpret_cast<const u8*>(p.b) + b_row * p.k_bytes, p.k_bytes);

    TileWriter writer{tile_digest(args, tile.row * columns + tile.column),
                      reinterpret_cast<u8*>(p.c) + (a_row * p.n + column) * kOutBytes, p.n * kOutBytes};
    math.store(writer);
    writer.digest.publish();
}

} // namespace cdna

#define MFMA_GEMM(name, T)                                                                               \
    OPERANDS_AND_REFERENCE(name, T)                                                                      \
    KERNEL(gemm_mfma_##name, GemmArgs, __launch_bounds__(cdna::kThreads)) { cdna::gemm<T>(args); }       \
    GEOMETRY(gemm_mfma_##name, cdna::kThreads, 2 * cdna::Math<T>::kStageBytes, 1, cdna::Math<T>::kSide, cdna::Math<T>::kSide)
