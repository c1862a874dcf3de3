// The entry points of the CUDA module. `cargo xtask kernels` compiles this file once for each architecture.

#include "convolution.cuh"
#include "frames.cuh"
#include "gemm/operands.cuh"
#include "portable.cuh"
#include "staged/fp32.cuh"
#include "staged/fp64.cuh"
#include "staged/mma.cuh"
#include "train/module.cuh"

#define ELEMENT_TYPE(name, T, Math)                                                                          \
    OPERANDS_AND_REFERENCE(name, T)                                                                          \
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

#define CONVOLUTION_TYPE(name, T)                                                   \
    KERNEL(convolution_##name, ConvolutionArgs) { convolution::compare<T>(args); } \
    GEOMETRY(convolution_##name, convolution::kThreads, 0, 1)

CONVOLUTION_TYPE(fp32, float)
CONVOLUTION_TYPE(fp16, Half)
CONVOLUTION_TYPE(bf16, Bfloat16)
KERNEL(frame_sum, FrameArgs) { frames::sum(args); }
GEOMETRY(frame_sum, frames::kThreads, 0, 1)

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

#define LAYER_TYPE(name, T)                                                                               \
    HOPPER_KERNEL(train_forward_##name, (hopper::gemm<T, hopper::Use::kForward>), hopper::kTileColumns, 0)   \
    HOPPER_KERNEL(train_backward_##name, (hopper::gemm<T, hopper::Use::kBackward>), hopper::kTileColumns, 0) \
    HOPPER_KERNEL(train_weights_##name, (hopper::gemm<T, hopper::Use::kWeights>), hopper::kTileColumns, 0)

LAYER_TYPE(bf16, Bf16)
LAYER_TYPE(fp16, Fp16)
#endif
