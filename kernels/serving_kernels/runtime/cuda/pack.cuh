// Elements that move as one load or store of up to 16 bytes.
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

  // Never the read-only path (const __restrict__, __ldg): the compiler may hoist such a load above the wait for
  // the previous kernel. `once` makes the data leave the caches first.
  __device__ void load(const T* from, bool once = false) {
    raw = once ? __ldcs(reinterpret_cast<const Raw*>(from)) : *reinterpret_cast<const Raw*>(from);
  }

  __device__ void store(T* to, bool once = false) const {
    if (once) __stcs(reinterpret_cast<Raw*>(to), raw);
    else *reinterpret_cast<Raw*>(to) = raw;
  }
};
