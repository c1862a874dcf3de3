// The main loop of the Hopper GEMMs. A block makes a 128 x 256 tile: one thread loads, and two warpgroups
// multiply 64 rows each. The two blocks of a cluster lie one above the other, and each loads half of their B.
#pragma once

#include "async.cuh"
#include "wgmma.cuh"

namespace hopper {

constexpr u32 kTileRows = 128, kTileColumns = 256, kStepBytes = 128;
constexpr u32 kStages = 4, kCluster = 2;
constexpr u32 kMathWarps = 8, kThreads = (kMathWarps + 4) * 32;
constexpr u32 kLoadRows = 128, kLoadBytes = kLoadRows * kStepBytes, kStageBytes = 3 * kLoadBytes;
constexpr u32 kStoreRows = 16, kStoreBytes = kStoreRows * 128;

// Shared memory holds the stages, two store buffers for each warp, and the barriers.
constexpr u32 kStoreOffset = kStages * kStageBytes;
constexpr u32 kBarrierOffset = kStoreOffset + kMathWarps * 2 * kStoreBytes;
constexpr u32 kSharedBytes = kBarrierOffset + 2 * kStages * 8;
static_assert(kSharedBytes <= 227 * 1024);

// A layer's three products. Going backward, B is turned: its rows are K. For the weights' gradient, so is A.
enum class Use { kPlain, kForward, kBackward, kWeights };

class Pipeline {
    u32 turn = 0; // counts steps; it gives the stage and the barriers' parity

    DEVICE u32 stage() const { return base + turn % kStages * kStageBytes; }
    DEVICE u32 parity() const { return turn / kStages % 2; }
    DEVICE u32 filled(u32 at) const { return base + kBarrierOffset + at % kStages * 8; }
    DEVICE u32 freed(u32 at) const { return filled(at) + kStages * 8; }

    // Both loaders write into this block's stages, so both are told.
    DEVICE void release(u32 at) const {
        if (lane_id() < kCluster) barrier_arrive_at(freed(at), lane_id());
    }

    // One group of instructions stays in flight, so the tensor cores do not wait between steps.
    template <class T, Use kUse> DEVICE void multiply_step(typename T::Sum (&sums)[kSums], u32 warp, u32 step) {
        constexpr bool kTurnedA = kUse == Use::kWeights, kTurnedB = kUse >= Use::kBackward;
        const u64 a = (kTurnedA ? turned_descriptor : operand_descriptor)(stage() + warp / 4 * 64 * kStepBytes);
        const u64 b = (kTurnedB ? turned_descriptor : operand_descriptor)(stage() + kLoadBytes);
        barrier_wait(filled(turn), parity());
        wgmma_begin();
        UNROLL for (u32 k = 0; k < kStepBytes / 32; ++k)
            wgmma<kTurnedA, kTurnedB>(T{}, sums, a + (kTurnedA ? kTurnedStep : 2) * k, b + (kTurnedB ? kTurnedStep : 2) * k, step | k);
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) release(turn - 1);
        ++turn;
    }

  public:
    u32 base;

    DEVICE explicit Pipeline(const GemmArgs& args) {
        extern __shared__ __align__(1024) u8 hopper_shared[];
        base = shared_address(hopper_shared);
        if (threadIdx.x == 0) {
            prefetch_map(args.a_map);
            prefetch_map(args.b_map);
            UNROLL for (u32 at = 0; at < kStages; ++at) {
                barrier_init(filled(at), 1);
                barrier_init(freed(at), kMathWarps * kCluster);
            }
            asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
        }
        cluster_sync();
        await_previous_launch();
    }

    static DEVICE void become_loader() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
    static DEVICE void become_multiplier() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

    // One step of K, for the loading thread. The rows of a turned operand's matrix start at `first_k`.
    template <Use kUse = Use::kPlain> DEVICE void load(const GemmArgs& args, u32 a_row, u32 b_row, u32 step, u32 first_k = 0) {
        const u32 rank = blockIdx.x % kCluster, byte = step * kStepBytes, k = first_k + step * 64;
        const u32 a = stage(), b = stage() + (1 + rank) * kLoadBytes;
        barrier_wait(freed(turn), parity() ^ 1);
        barrier_expect(filled(turn), kStageBytes);
        if constexpr (kUse == Use::kWeights) {
            UNROLL for (u32 i = 0; i < 2; ++i) tma_load(a + i * kTurnedBytes, args.a_map, 2 * a_row + i * 128, k, filled(turn));
        } else {
            tma_load(a, args.a_map, byte, a_row, filled(turn));
        }
        if constexpr (kUse >= Use::kBackward) {
            UNROLL for (u32 i = 0; i < 2; ++i)
                tma_load_pair(b + i * kTurnedBytes, args.b_map, 2 * (b_row + rank * kLoadRows) + i * 128, k, filled(turn));
        } else {
            tma_load_pair(b, args.b_map, byte, b_row + rank * kLoadRows, filled(turn));
        }
        ++turn;
    }

    // A block must not leave while the other one may still signal its barriers.
    DEVICE void drain() {
        for (u32 left = kStages; left > 0; --left, ++turn) barrier_wait(freed(turn), parity() ^ 1);
    }

    // `meanwhile(i)` is called for each i below kChores, with the tensor cores busy on step i.
    template <class T, int kChores, Use kUse = Use::kPlain, class Chore>
    DEVICE void multiply(typename T::Sum (&sums)[kSums], u32 warp, u32 steps, Chore meanwhile) {
        UNROLL for (int step = 0; step < kChores; ++step) {
            if (step < steps) multiply_step<T, kUse>(sums, warp, step);
            meanwhile(step);
        }
        for (u32 step = kChores; step < steps; ++step) multiply_step<T, kUse>(sums, warp, step);
        wgmma_wait<0>();
        release(turn - 1);
        UNROLL for (int i = 0; i < kSums; ++i) pin(sums[i]);
    }
};

} // namespace hopper
