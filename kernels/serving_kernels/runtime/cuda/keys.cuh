// Keys are integers that sort in the same order as the floats that they encode. A warp finds the largest of 32
// integers in one instruction, whereas floats take five shuffles.
#pragma once
#include "runtime/cuda/intrinsics.cuh"

constexpr int NEVER = -2147483647 - 1;  // below the key of every number
constexpr int LOWEST = NEVER + 0x7FFFFF;  // the key of -inf

__device__ inline int flip_negatives(int bits) { return bits ^ ((bits >> 31) & 0x7FFFFFFF); }

// Adding 0 turns -0.0 into 0.0, so that the two tie.
__device__ inline int to_key(float value) { return flip_negatives(__float_as_int(value + 0.0f)); }

__device__ inline float from_key(int key) { return __int_as_float(flip_negatives(key)); }

__device__ inline float nan_to_lowest(float value) { return fmaxf(value, from_key(LOWEST)); }

__device__ inline float nan_to_zero(float value) { return value == value ? value : 0.0f; }
