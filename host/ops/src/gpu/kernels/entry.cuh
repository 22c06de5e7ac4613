// `KERNEL(name, max_threads, parameters...) { body }` defines a kernel as `cuda/kernel.rs` launches it.
#pragma once

// As `Argument::fits` reads them.
template <class T> constexpr unsigned char KIND = 0;
template <> constexpr unsigned char KIND<int> = 1;
template <> constexpr unsigned char KIND<unsigned> = 2;
template <> constexpr unsigned char KIND<count> = 3;
template <> constexpr unsigned char KIND<unsigned long long> = 4;
template <> constexpr unsigned char KIND<float> = 5;
template <> constexpr unsigned char KIND<bf16> = 6;
template <class T> constexpr unsigned char KIND<const T*> = 0x10 | KIND<T>;
template <class T> constexpr unsigned char KIND<T*> = 0x20 | KIND<T>;

// The host compares each launch's arguments with this.
template <class Function> struct Signature;
template <class... Parameters>
struct Signature<void(Parameters...)> {
  unsigned char kinds[sizeof...(Parameters)] = {KIND<Parameters>...};
};

// Eight bytes for each argument.
template <class Function> struct Arguments;
template <class Last>
struct Arguments<void(Last)> {
  alignas(8) Last first;
};
template <class First, class... Rest>
struct Arguments<void(First, Rest...)> {
  alignas(8) First first;
  Arguments<void(Rest...)> rest;
};

template <auto BODY, class First, class... Rest, class... Given>
DEVICE void call(const Arguments<void(First, Rest...)>& arguments, Given... given) {
  if constexpr (sizeof...(Rest) == 0) {
    BODY(given..., arguments.first);
  } else {
    call<BODY>(arguments.rest, given..., arguments.first);
  }
}

// For `max_threads`, where the assembler would otherwise spill registers to fit more blocks.
#define UNCROWDED(threads) threads, 1

// A fault surfaces long after its launch, and leaves the GPU's memory unreadable. So each kernel
// first writes its number to `last_started`, which is the host's memory.
#define KERNEL(name, max_threads, ...)                                                       \
  DEVICE void name##_body(__VA_ARGS__);                                                      \
  extern "C" {                                                                               \
  __device__ Signature<void(__VA_ARGS__)> name##_signature;                                  \
  __global__ void __launch_bounds__(max_threads)                                             \
      name(volatile unsigned* last_started, unsigned number, Arguments<void(__VA_ARGS__)> own) { \
    if ((blockIdx.x | blockIdx.y | threadIdx.x) == 0) *last_started = number;                \
    call<name##_body>(own);                                                                  \
  }                                                                                          \
  }                                                                                          \
  DEVICE void name##_body(__VA_ARGS__)
