// The persistent Hopper GEMM. Each pair of blocks stays on its SMs and takes every n-th pair of tiles, so the
// loads of one tile overlap the output of the last.
#pragma once

#include "../gemm/tile.cuh"
#include "pipeline.cuh"

namespace hopper {

constexpr u32 kBand = 8;

// Each warp sends its 16 rows out in pieces 128 bytes wide, through two swizzled buffers of its own.
template <class T>
DEVICE void store_tile(const GemmArgs& args, typename T::Sum (&sums)[kSums], u32 warp, u32 buffers, TilePlace tile) {
    using Out = typename T::Out;
    constexpr int kPieces = kTileColumns * sizeof(Out) / 128, kPairs = kSums / 2 / kPieces, kPairWords = sizeof(Out) / 2;
    const u32 lane = lane_id();
    Digest digest = tile_digest(args, tile.row * (args.matrices.n / kTileColumns) + tile.column);
    UNROLL for (int piece = 0; piece < kPieces; ++piece) {
        // Pair p lies in row lane / 4 + 8 * (p % 2), at column 8 * (p / 2) + 2 * (lane % 4).
        u32 words[16];
        UNROLL for (int p = 0; p < kPairs; ++p) {
            const int first = 2 * (piece * kPairs + p);
            pack_pair<Out>(sums[first], sums[first + 1], words + p * kPairWords);
        }
        digest.add(piece, words, [&](int i) {
            const int p = i / kPairWords;
            return make_uint2(warp * kStoreRows + lane / 4 + p % 2 * 8,
                              piece * 32 + (p / 2 * 4 + lane % 4) * kPairWords + i % kPairWords);
        });

        const u32 buffer = buffers + piece % 2 * kStoreBytes;
        if (lane == 0) tma_store_wait<1>();
        __syncwarp();
        if constexpr (sizeof(Out) == 2) {
            UNROLL for (int i = 0; i < 4; ++i) {
                const u32 to = buffer + lane % 16 * 128 + ((2 * i + lane / 16) ^ lane % 8) * 16;
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                             "r"(words[4 * i]), "r"(words[4 * i + 1]), "r"(words[4 * i + 2]), "r"(words[4 * i + 3])
                             : "memory");
            }
        } else {
            UNROLL for (int p = 0; p < kPairs; ++p) {
                const u32 chunk = (p / 2 * 2 + lane % 4 / 2) ^ lane / 4;
                const u32 to = buffer + (lane / 4 + p % 2 * 8) * 128 + chunk * 16 + lane % 2 * 8;
                asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(words[2 * p]), "r"(words[2 * p + 1])
                             : "memory");
            }
        }
        tma_fence();
        __syncwarp();
        if (lane == 0)
            tma_store(args.c_map, (tile.column * kPieces + piece) * 128, tile.row * kTileRows + warp * kStoreRows, buffer);
    }
    digest.publish();
}

template <class T> DEVICE void gemm(const GemmArgs& args) {
    Pipeline pipeline(args);
    const Matrices& p = args.matrices;
    const u32 rows = p.m / (kCluster * kTileRows), columns = p.n / kTileColumns, steps = p.k_bytes / kStepBytes;
    // The fewest clusters that need no more waves: each wave is then full, and at 8192 a square. The power that
    // the others would have drawn goes to the clock, and the rotation gives every SM its share of the work.
    const u32 resident = gridDim.x / kCluster, pairs = rows * columns * p.batch;
    const u32 waves = (pairs + resident - 1) / resident, clusters = (pairs + waves - 1) / waves;
    const u32 seat = (blockIdx.x / kCluster + args.rotation) % resident, first = seat < clusters ? seat : pairs;
    const auto place = [&](u32 pair) {
        TilePlace tile = place_tile<kBand>(pair, rows, columns);
        tile.row = tile.row * kCluster + (blockIdx.x + args.rotation) % kCluster;
        return tile;
    };

    const u32 warp = warp_id();
    if (warp >= kMathWarps) {
        Pipeline::become_loader();
        if (threadIdx.x == kMathWarps * 32) {
            for (u32 pair = first; pair < pairs; pair += clusters) {
                const TilePlace tile = place(pair);
                const u32 b_row = tile.matrix * p.n + tile.column * kTileColumns;
                // Every other wave runs K backwards, to start on what the last one left in L2.
                const bool backwards = pair / clusters % 2;
                for (u32 step = 0; step < steps; ++step)
                    pipeline.load(args, tile.row * kTileRows, b_row, backwards ? steps - 1 - step : step, evict_normally());
            }
            pipeline.drain();
        }
    } else {
        Pipeline::become_multiplier();
        typename T::Sum sums[kSums];
        for (u32 pair = first; pair < pairs; pair += clusters) {
            const TilePlace tile = place(pair);
            pipeline.multiply<T>(sums, warp, steps);
            store_tile<T>(args, sums, warp, pipeline.base + kStoreOffset + warp * 2 * kStoreBytes, tile);
        }
        if (lane_id() == 0) tma_store_wait<0>();
    }
}

} // namespace hopper
