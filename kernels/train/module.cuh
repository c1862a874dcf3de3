// The entry points of GPT training. A geometry of 0 threads leaves their number to the host.
#pragma once

#include "attention.cuh"
#include "layers.cuh"
#include "tokens.cuh"
#include "weights.cuh"

#define TRAINING_KERNEL(name, type, T, Args, bounds, ...)                           \
    KERNEL(train_##name##_##type, Args, __launch_bounds__ bounds) { train::name<T>(args); } \
    GEOMETRY(train_##name##_##type, __VA_ARGS__)
#define PLAIN_KERNEL(name, type, T, Args, rows) TRAINING_KERNEL(name, type, T, Args, (train::kThreads), train::kThreads, 0, 1, rows)
#define ROW_KERNEL(name, type, T, Args, rows) TRAINING_KERNEL(name, type, T, Args, (train::kWidestNorm / 8), 0, 0, 1, rows)
#define ATTENTION_KERNEL(name, type, T, blocks, bytes) \
    TRAINING_KERNEL(name, type, T, AttentionArgs, (train::kSquareThreads, blocks), train::kSquareThreads, train::bytes, 1, train::kSide)

#define TRAINING_TYPE(type, T)                                                          \
    ROW_KERNEL(embed, type, T, TokenArgs, 1)                                            \
    ROW_KERNEL(word_gradients, type, T, TokenArgs, 1)                                   \
    ROW_KERNEL(place_gradients, type, T, TokenArgs, 1)                                  \
    ROW_KERNEL(norm, type, T, NormArgs, train::kRowsInFlight)                           \
    ROW_KERNEL(norm_backward, type, T, NormBackwardArgs, train::kRowsPerSum)            \
    PLAIN_KERNEL(gelu, type, T, MapArgs, train::kRowsInFlight)                          \
    PLAIN_KERNEL(column_sums, type, T, MapArgs, train::kRowsPerSum)                     \
    PLAIN_KERNEL(fold, type, T, MapArgs, 1)                                             \
    PLAIN_KERNEL(start, type, T, SpanArgs, 1)                                           \
    PLAIN_KERNEL(adamw, type, T, AdamArgs, 1)                                           \
    PLAIN_KERNEL(sum_peers, type, T, PeerArgs, 1)                                       \
    ATTENTION_KERNEL(attend, type, T, 4, kForwardBytes)                                 \
    ATTENTION_KERNEL(query_gradients, type, T, 4, kAttentionBytes)                      \
    ATTENTION_KERNEL(key_gradients, type, T, 3, kAttentionBytes)                        \
    TRAINING_KERNEL(loss, type, T, TokenArgs, (train::kLossThreads, train::kLossBlocks), train::kLossThreads, 0, 1, 1)

TRAINING_TYPE(bf16, Bf16)
TRAINING_TYPE(fp16, Fp16)
KERNEL(train_digest, SpanArgs) { train::digest(args); }
GEOMETRY(train_digest, train::kThreads, 0, 1)

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
PLAIN_KERNEL(add_bias, bf16, Bf16, MapArgs, 1)
PLAIN_KERNEL(add_bias, fp16, Fp16, MapArgs, 1)
KERNEL(train_transpose, MapArgs) { train::transpose(args); }
GEOMETRY(train_transpose, train::kThreads, 0, 1, train::kTransposeSide, train::kTransposeSide)
#endif
