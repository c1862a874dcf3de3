// The entry points of the CUDA module. `cargo xtask kernels` compiles this file once for each architecture.

#include "gemm/fill.cuh"
#include "gemm/reference.cuh"
#include "memory.cuh"
#include "peers.cuh"
#include "staged/fp32.cuh"
#include "staged/fp64.cuh"
#include "staged/mma.cuh"
#include "terms.cuh"
#include "units.cuh"

#define KERNEL(name, Args, ...) extern "C" __global__ void __VA_ARGS__ name(const __grid_constant__ Args args)

// Inputs, the reference and the portable GEMM of one element type.
#define ELEMENT_TYPE(name, T, Math)                                                                          \
    KERNEL(fill_##name, FillArgs) { fill<T>(args); }                                                         \
    GEOMETRY(fill_##name, 256, 0, 1)                                                                         \
    KERNEL(reference_##name, ReferenceArgs, __launch_bounds__(reference::kThreads)) {                        \
        reference::compare<T>(args);                                                                         \
    }                                                                                                        \
    GEOMETRY(reference_##name, reference::kThreads, 0, 1, reference::kTile, reference::kTile)                \
    KERNEL(gemm_staged_##name, GemmArgs, __launch_bounds__(staged::kThreads, 1)) { staged::gemm<Math>(args); } \
    GEOMETRY(gemm_staged_##name, staged::kThreads, Math::kStages * Math::kStageBytes, 1, Math::kTileRows, Math::kTileColumns)

ELEMENT_TYPE(fp64, Fp64, staged::Fp64Math)
ELEMENT_TYPE(fp32, Fp32, staged::Fp32Math)
ELEMENT_TYPE(tf32, Tf32, staged::TensorMath<Tf32>)
ELEMENT_TYPE(fp16, Fp16, staged::TensorMath<Fp16>)
ELEMENT_TYPE(bf16, Bf16, staged::TensorMath<Bf16>)
ELEMENT_TYPE(int8, Int8, staged::TensorMath<Int8>)
#if __CUDA_ARCH__ >= 890
ELEMENT_TYPE(e4m3, E4m3, staged::TensorMath<E4m3>)
ELEMENT_TYPE(e5m2, E5m2, staged::TensorMath<E5m2>)
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "hopper/gemm.cuh"
#include "hopper/split.cuh"

#define HOPPER_KERNEL(name, body, tile_columns, slices)                                                              \
    KERNEL(name, GemmArgs, __cluster_dims__(hopper::kCluster) __launch_bounds__(hopper::kThreads, 1)) { body(args); } \
    GEOMETRY(name, hopper::kThreads, hopper::kSharedBytes, hopper::kCluster, hopper::kTileRows, tile_columns, \
             hopper::kLoadRows, hopper::kStoreRows, slices)

HOPPER_KERNEL(gemm_wgmma_tf32, hopper::gemm<Tf32>, hopper::kTileColumns, 0)
HOPPER_KERNEL(gemm_wgmma_fp16, hopper::gemm<Fp16>, hopper::kTileColumns, 0)
HOPPER_KERNEL(gemm_wgmma_bf16, hopper::gemm<Bf16>, hopper::kTileColumns, 0)
HOPPER_KERNEL(gemm_wgmma_e4m3, hopper::gemm<E4m3>, hopper::kTileColumns, 0)
HOPPER_KERNEL(gemm_wgmma_e5m2, hopper::gemm<E5m2>, hopper::kTileColumns, 0)
HOPPER_KERNEL(gemm_wgmma_int8, hopper::gemm<Int8>, hopper::kTileColumns, 0)
HOPPER_KERNEL(gemm_split_e4m3, hopper::split_gemm<E4m3>, hopper::kPieceColumns, hopper::kSlices)
#endif

#define MEMORY_KERNEL(name, Args, S, ...)                                                                    \
    KERNEL(name, Args, __launch_bounds__(memory::S::kThreads)) { __VA_ARGS__(args); }                        \
    GEOMETRY(name, memory::S::kThreads, 0, 1, 1, memory::S::kBytes)

MEMORY_KERNEL(memory_write, SweepArgs, WriteShape, memory::sweep<memory::WriteShape, false, true>)
MEMORY_KERNEL(memory_check, SweepArgs, ReadShape, memory::sweep<memory::ReadShape, true, false>)
MEMORY_KERNEL(memory_check_write, SweepArgs, ReplaceShape, memory::sweep<memory::ReplaceShape, true, true>)
MEMORY_KERNEL(memory_copy, CopyArgs, CopyShape, memory::copy<memory::CopyShape>)
MEMORY_KERNEL(link_copy, CopyArgs, LinkShape, memory::strided_copy<memory::LinkShape>)

KERNEL(peer_copy, PeerArgs, __launch_bounds__(peers::Shape::kThreads)) { peers::copy(args); }
GEOMETRY(peer_copy, peers::Shape::kThreads, 0, 1)
KERNEL(peer_sum, PeerArgs, __launch_bounds__(peers::Shape::kThreads)) { peers::sum(args); }
GEOMETRY(peer_sum, peers::Shape::kThreads, 0, 1)
KERNEL(terms_write, TermsArgs, __launch_bounds__(terms::kThreads)) { terms::sweep<false>(args); }
GEOMETRY(terms_write, terms::kThreads, 0, 1)
KERNEL(terms_check, TermsArgs, __launch_bounds__(terms::kThreads)) { terms::sweep<true>(args); }
GEOMETRY(terms_check, terms::kThreads, 0, 1)

KERNEL(exercise_units, UnitArgs, __launch_bounds__(kUnitThreads)) { units::exercise(args); }
GEOMETRY(exercise_units, kUnitThreads, kAny, 1)

// The smallest kernel that still proves it ran, for timing launches.
KERNEL(count, CountArgs) { ++*reinterpret_cast<u64*>(args.counter); }
GEOMETRY(count, 1, 0, 1)
