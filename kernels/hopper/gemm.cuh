// The persistent Hopper GEMM. Each pair of blocks stays on its SMs and takes every n-th pair of tiles, so the
// loads of one tile overlap the output of the last.
#pragma once

#include "../train/vector.cuh"
#include "outbox.cuh"

namespace hopper {

constexpr u32 kBand = 8;

template <class T> DEVICE void add_bias(float (&sums)[kSums], const u32* bias) {
    UNROLL for (int i = 0; i < kSums; i += 4) {
        const float2 pair = train::unpack<T>(__ldg(bias + i + lane_id() % 4));
        sums[i] += pair.x, sums[i + 1] += pair.y, sums[i + 2] += pair.x, sums[i + 3] += pair.y;
    }
}

template <class T, Use kUse = Use::kPlain> DEVICE void gemm(const GemmArgs& args) {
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
                const u32 a_row = tile.row * kTileRows - (kUse == Use::kWeights ? tile.matrix * p.m : 0);
                const u32 b_row = (kUse >= Use::kBackward ? 0 : tile.matrix * p.n) + tile.column * kTileColumns;
                // Every other wave runs K backwards, to start on what the last one left in L2. A layer's sums must not
                // depend on the number of SMs.
                const bool backwards = kUse == Use::kPlain && pair / clusters % 2;
                for (u32 step = 0; step < steps; ++step)
                    pipeline.load<kUse>(args, a_row, b_row, backwards ? steps - 1 - step : step, tile.matrix * steps * 64);
            }
            pipeline.drain();
        }
    } else {
        Pipeline::become_multiplier();
        typename T::Sum sums[kSums];
        Outbox<T> outbox(args, pipeline.base, warp);
        for (u32 pair = first; pair < pairs; pair += clusters) {
            const TilePlace tile = place(pair);
            const u32* bias = reinterpret_cast<const u32*>(args.bias) + tile.column * kTileColumns / 2;
            if (kUse == Use::kForward && args.bias) asm volatile("prefetch.global.L1 [%0];" ::"l"(bias + lane_id() % 16 * 8));
            pipeline.multiply<T, Outbox<T>::kHeld, kUse>(sums, warp, steps, [&](int piece) { outbox.send_held(piece); });
            if constexpr (kUse == Use::kForward) {
                if (args.bias) add_bias<T>(sums, bias);
            }
            outbox.put(sums, tile);
        }
        UNROLL for (int piece = 0; piece < Outbox<T>::kHeld; ++piece) outbox.send_held(piece);
        if (lane_id() == 0) tma_store_wait<0>();
    }
}

} // namespace hopper
