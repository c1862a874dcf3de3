// What the host and the training kernels exchange. src/gpu/abi.rs holds the same layouts.
// Activations, weights and gradients have 16 bits; statistics, partial sums and the optimizer's state are floats.
#pragma once

#include "../abi.h"

// stream = before + addend, and normed = its layer norm. `addend` may be 0.
struct NormArgs {
    u64 stream, before, addend, normed, gain, shift;
    u64 statistics; // the mean and the reciprocal deviation of each row
    u32 width, padding;
};

// out = upstream + the gradient that reaches the stream through the norm. `upstream` may be 0.
struct NormBackwardArgs {
    u64 out, gradient, upstream, stream, gain, statistics;
    u64 partials[3]; // each block's sums for the gain, for the shift, and of `out`
    u32 width;
    u32 pitch; // in floats, from one block's partial sums to the next's
};

struct MapArgs {
    u64 out, in, partials;
    u32 rows, columns, pitch, padding;
};

// A row of `qkv` holds the queries of all heads, then the keys, then the values.
struct AttentionArgs {
    u64 qkv, out, qkv_gradient, out_gradient;
    u64 totals; // for each head and query, the base-2 logarithm of the softmax's denominator
    u64 deltas; // and the dot product of its output with that output's gradient
    u32 sequence, heads;
};

struct TokenArgs {
    u64 tokens; // the inputs, or for the loss the targets
    u64 order;  // the places of the tokens, sorted by token
    u64 rows;   // one for each token: of the stream, or of logits
    u64 words, places, losses;
    u32 count, sequence, width, vocabulary;
    float scale; // of the logits' gradient
    u32 padding;
};

struct AdamArgs {
    u64 weights, gradient, master, mean, variance, count;
    float rate, decay, betas[2], corrections[2], epsilon, unscale;
    u32 is_first, padding; // the first step makes the state
};

struct SpanArgs {
    u64 base, count;
    u64 seed, digest;
    float mean, deviation;
};
