// Runs the kernels' own source on the CPU. `emulator.rs` sends launches to standard input, and
// reads what they wrote from standard output.

#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "hardware.h"

// What the smallest GPU of capability 8.0 or later gives a block.
constexpr size_t MAX_SHARED_BYTES = 99 << 10;

struct bf16;

// The names that `emulator.rs` has for arguments.
template <class T> const std::string KIND;
template <> const std::string KIND<float> = "f32";
template <> const std::string KIND<bf16> = "bf16";
template <> const std::string KIND<int> = "i32";
template <> const std::string KIND<unsigned> = "u32";
template <> const std::string KIND<long long> = "i64";
template <> const std::string KIND<unsigned long long> = "key";

struct Argument {
  std::string kind;
  uint64_t word;
};

template <class T>
T unpacked(const Argument& argument) {
  std::string expected;
  if constexpr (std::is_pointer_v<T>) {
    using Target = std::remove_pointer_t<T>;
    expected = std::string(std::is_const_v<Target> ? "in:" : "out:") + (argument.word ? KIND<std::remove_const_t<Target>> : "null");
  } else {
    expected = KIND<T>;
  }
  if (argument.kind != expected) fail(("an argument is " + argument.kind + ", not " + expected).c_str());
  T value;
  std::memcpy(&value, &argument.word, sizeof value);
  return value;
}

struct Kernel {
  unsigned max_threads;
  std::function<std::function<void()>(const std::vector<Argument>&)> bind;
};
std::map<std::string, Kernel> kernels;

template <class... Parameters>
bool enrol(const char* name, unsigned max_threads, void (*kernel)(Parameters...)) {
  kernels[name] = {max_threads, [kernel](const std::vector<Argument>& arguments) {
    if (arguments.size() != sizeof...(Parameters)) fail("the number of arguments is wrong");
    auto next = arguments.begin();
    const std::tuple<Parameters...> values{unpacked<Parameters>(*next++)...};
    return std::function<void()>([kernel, values] { std::apply(kernel, values); });
  }};
  return true;
}

#define KERNEL(name, max_threads, ...)                         \
  void name(__VA_ARGS__);                                      \
  const bool enrolled_##name = enrol(#name, max_threads, name); \
  void name(__VA_ARGS__)

#define EMULATED
#include "all.cu"

// Of exactly the tensor's size, so that the sanitizer sees any access beyond it.
struct Buffer {
  std::unique_ptr<char, decltype(&std::free)> allocation{nullptr, std::free};
  char* start;
  size_t bytes;

  Buffer(size_t bytes, size_t misalignment) : bytes(bytes) {
    void* memory;
    if (posix_memalign(&memory, 16, misalignment + bytes)) fail("out of memory");
    allocation.reset(static_cast<char*>(memory));
    start = allocation.get() + misalignment;
  }
};

void run_grid() {
  static bool is_reversed;
  const Buffer shared(shared_bytes, 0);
  shared_start = shared.start;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      std::memset(shared_start, POISON, shared_bytes);
      threads::run_block(is_reversed = !is_reversed);
      for (const auto& pending : copies) {
        if (!pending.empty()) fail("a block ended with copies under way");
      }
    }
  }
}

int main() {
  std::ios::sync_with_stdio(false);
  std::string name;
  size_t argument_count;
  while (std::cin >> name >> gridDim.x >> gridDim.y >> blockDim.x >> shared_bytes >> argument_count) {
    std::vector<Argument> arguments(argument_count);
    std::vector<Buffer> inputs, outputs;
    for (auto& [kind, word] : arguments) {
      size_t bytes;
      std::cin >> kind >> word >> bytes;
      std::cin.ignore();
      if (bytes == 0) continue;
      const Buffer& buffer = (kind.starts_with("out:") ? outputs : inputs).emplace_back(bytes, word % 16);
      std::cin.read(buffer.start, bytes);
      word = reinterpret_cast<uintptr_t>(buffer.start);
    }
    if (!kernels.contains(name)) fail("there is no such kernel");
    const bool fits = gridDim.x > 0 && gridDim.y > 0 && gridDim.y < 65536 && shared_bytes <= MAX_SHARED_BYTES &&
                      blockDim.x > 0 && blockDim.x % 32 == 0 && blockDim.x <= kernels[name].max_threads;
    if (!fits) fail("a GPU would refuse this geometry");
    threads::kernel = kernels[name].bind(arguments);
    run_grid();
    for (const Buffer& buffer : outputs) std::cout.write(buffer.start, buffer.bytes);
    std::cout.flush();
  }
}
