// A pack is a group of adjacent elements that one vectorised load or store moves, up to 16 bytes.
#pragma once
#include "runtime/cuda/intrinsics.cuh"

template <int BYTES> struct Bits;
template <> struct Bits<16> { using type = uint4; };
template <> struct Bits<8> { using type = uint2; };
template <> struct Bits<4> { using type = unsigned; };
template <> struct Bits<2> { using type = unsigned short; };

template <class T, int COUNT> union Pack {
  using Raw = typename Bits<COUNT * sizeof(T)>::type;
  Raw raw;
  T values[COUNT];

  __device__ Pack() {}

  // Never use the read-only path (const __restrict__, __ldg): the compiler may hoist such a load above the wait for
  // the previous kernel. `streaming` marks the data to be evicted from the caches first.
  __device__ void load(const T* from, bool streaming = false) {
    raw = streaming ? __ldcs(reinterpret_cast<const Raw*>(from)) : *reinterpret_cast<const Raw*>(from);
  }

  __device__ void store(T* to, bool streaming = false) const {
    if (streaming) __stcs(reinterpret_cast<Raw*>(to), raw);
    else *reinterpret_cast<Raw*>(to) = raw;
  }
};
