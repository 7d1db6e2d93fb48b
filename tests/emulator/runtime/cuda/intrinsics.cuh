// Takes the place of the package's file of this name, and of as much of CUDA as the kernels use.
#pragma once
#include "scheduler.h"

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

static const Thread* this_thread;
struct Axis { unsigned x; };
#define threadIdx Axis{this_thread->index}
#define blockIdx Axis{this_thread->block}
#define gridDim Axis{this_thread->grid_size}

template <class To, class From> To cast_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

struct alignas(8) uint2 { unsigned words[2]; };
struct alignas(16) uint4 { unsigned words[4]; };
using __half = _Float16;
struct __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    const unsigned wide = cast_bits<unsigned>(value);
    bits = value == value ? (wide + 0x7FFF + (wide >> 16 & 1)) >> 16 : 0x7FFF;
  }
  operator float() const { return cast_bits<float>(unsigned(bits) << 16); }
};

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }
inline float fmaxf(float a, float b) { return a != a || b > a ? b : a; }
#define fabsf __builtin_fabsf
#define tanhf __builtin_tanhf
#define __expf __builtin_expf
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __float_as_int cast_bits<int>
#define __int_as_float cast_bits<float>
#define quick_exp2 __builtin_exp2f
#define quick_sqrt __builtin_sqrtf
inline float quick_reciprocal(float x) { return 1 / x; }
inline float __saturatef(float x) { return x > 0 ? min(x, 1.0f) : 0.0f; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (1ULL * high << 32 | low) >> by % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (1ULL * high << 32 | low) << by % 32 >> 32;
}

// The compiler's alignment check calls this.
extern "C" __attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void*, void*) {
  this_thread->report_misaligned();
}

template <class T> T __ldcs(const T* from) { return *from; }
template <class T> void __stcs(T* to, T value) { *to = value; }
template <class T> T atomicAdd(T* to, T value) {
  const T before = *to;
  *to += value;
  return before;
}

inline void await_previous_kernel() {}
inline void __syncthreads() { this_thread->sync_block(); }
inline void __syncwarp() { this_thread->exchange(0); }
inline int own_lane() { return this_thread->index % 32; }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  return cast_bits<T>(this_thread->exchange(cast_bits<unsigned long long>(value))[lane & 31]);
}
template <class T> T __shfl_xor_sync(unsigned all, T value, int bits) {
  return __shfl_sync(all, value, own_lane() ^ bits);
}
template <class T> T __shfl_up_sync(unsigned all, T value, int by) {
  return __shfl_sync(all, value, own_lane() < by ? own_lane() : own_lane() - by);
}

template <class Combine> int warp_reduce(int value, Combine combine) {
  const unsigned long long* values = this_thread->exchange(value);
  int result = values[0];
  for (int lane = 1; lane < 32; ++lane) result = combine(result, int(values[lane]));
  return result;
}
inline int warp_max(int value) { return warp_reduce(value, max<int>); }
inline int warp_sum(int value) { return warp_reduce(value, [](int a, int b) { return a + b; }); }
inline unsigned __ballot_sync(unsigned, bool vote) {
  return warp_reduce(unsigned(vote) << own_lane(), [](int a, int b) { return a | b; });
}

// Python passes each argument as a 64-bit word.
template <class... Parameters> struct Signature {
  static constexpr int count = sizeof...(Parameters);
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  // Braces, because they fix the order in which the words are taken.
  static void call(void (*kernel)(Parameters...), const unsigned long long* words) {
    Call{kernel, cast_bits<Parameters>(*words++)...};
  }
};
template <class... Parameters> Signature<Parameters...> signature_of(void (*)(Parameters...));

#define EXPORT_KERNEL(kernel)                                                           \
  extern "C" int parameter_count() { return decltype(signature_of(kernel))::count; }    \
  extern "C" void run_thread(const Thread* thread, const unsigned long long* words) {   \
    this_thread = thread;                                                               \
    decltype(signature_of(kernel))::call(kernel, words);                                \
  }
