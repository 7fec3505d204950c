// The types that cross between C++ and Rust. ../src/ffi.rs mirrors them, and both assert their sizes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tch_flops {

template <class T>
struct Slice {
  const T* data = nullptr;
  size_t size = 0;
};

inline Slice<char> slice_of(const std::string& text) { return {text.data(), text.size()}; }

static_assert(sizeof(at::Tensor) == sizeof(c10::TensorImpl*));

// One argument or result of an operator.
struct Value {
  enum Kind : uint8_t { None, Int, Float, Ints, Dense, Sparse, Nested, List };
  Kind kind = None;
  int8_t dtype = 0;
  bool may_be_marked = true;  // false only for a dense tensor with no mark: see marks.h
  // Int and Float: the value. Sparse: stored elements. Nested: dimensions of one part.
  int64_t number = 0;
  // Ints: the values. Dense and Sparse: the shape. Nested: the parts' shapes, end to end.
  Slice<int64_t> ints;
  // List: the items. Sparse: non-zeros by row and by column, if the call has two sparse operands.
  Slice<Value> items;
  const at::Tensor* tensor = nullptr;
};
static_assert(sizeof(Value) == 56);

struct NodeId {
  uint64_t thread = 0;  // 0: no node
  uint64_t number = 0;
};

// What a thread is doing.
struct Context {
  NodeId next_node, running_node;
  bool is_recompute, is_dry_run, is_optimizer;
};
static_assert(sizeof(Context) == 40);

// What the composites around an operator know, and it does not.
struct Enclosing {
  const at::Tensor* uncast_operands[2];  // from before autocast, the likelier weight first
  int64_t causal_lengths[2];             // of an unfused causal attention's query and key
  const at::Tensor* mask;                // of an unfused attention; an undefined tensor if it cannot be read
  int64_t head_size;                     // of an attention, before padding
  uint8_t complex_part;                  // which of a complex convolution's real ones is next, from 1
};
static_assert(sizeof(Enclosing) == 56);

// What decides whether a call's fp32 work runs as tf32.
struct Tf32 {
  bool cublas = false, cudnn_convolution = false, cudnn_rnn = false;  // whether each may round
  bool is_cudnn_enabled = false;
  uint8_t channels_last = 0;  // one bit for each of the first arguments
};

// An operator call that succeeded.
struct FinishedCall {
  const void* op;
  Slice<Value> arguments, results;
  Context context;
  uint64_t first_node, end_node;  // the numbers of the autograd nodes that it made
  const Enclosing* enclosing;
  Tf32 tf32{};
  c10::DeviceIndex gpu = -1;  // the CUDA device that ran it, if one did
};
static_assert(sizeof(FinishedCall) == 112);

// One tensor of a measured call.
struct TensorUse {
  // LeftAlive: made inside the call, and neither returned nor freed.
  enum Access : uint8_t { ReadFirst, Read, Written, Returned, LeftAlive };
  const at::Tensor* tensor;  // null if it is LeftAlive
  const c10::StorageImpl* storage;
  uint64_t storage_bytes, bytes;
  c10::DeviceType device_type;
  c10::DeviceIndex device_index;
  Access access;
  bool is_trainable_leaf;  // or a view of one
  bool is_marked;          // see marks.h
};
static_assert(sizeof(TensorUse) == 40 && sizeof(c10::DeviceIndex) == 1);

// What Rust knows of an operator that is measured.
struct MeasuredOperator {
  const void* op;
  bool has_device_work;
  bool only_views;  // Rust then reads nothing of its calls' tensors but `tensor` and the device, and that of arguments alone
};
static_assert(sizeof(MeasuredOperator) == 16);

class DeviceTimer;

// An operator call that was measured. It may have failed.
struct MeasuredCall {
  const void* op;
  Slice<TensorUse> tensors;
  Slice<uint64_t> counts;  // their tags
  Context context;
  uint64_t first_node;
  uint64_t nanoseconds;  // on the host
  DeviceTimer* timer;    // null, or Rust's to free
  bool is_grad_enabled, is_on_shapes_alone;
};
static_assert(sizeof(MeasuredCall) == 112);

struct WatchedStorage {
  static constexpr uint64_t kFreed = UINT64_MAX;
  c10::StorageImpl* storage;
  uint64_t bytes;
};
static_assert(sizeof(WatchedStorage) == 16);

// Which counts see an operator whole. The others see its parts.
enum class SeenBy : uint8_t { None, All, AllOnMps, AllUnlessComposite, WithUserFormula };

// The positions of the two arguments of a product that may be weights, or -1.
struct OperandPositions {
  int32_t left = -1, right = -1;
};
static_assert(sizeof(OperandPositions) == 8);

// Where a tensor's elements are.
struct Memory {
  const c10::TensorImpl* tensor = nullptr;
  const c10::TensorImpl* base = nullptr;
  const c10::StorageImpl* storage = nullptr;
  uint64_t begin = 0, bytes = 0, storage_bytes = 0, elements = 0;
  bool requires_grad = false, is_marked = false;
};
static_assert(sizeof(Memory) == 64);

// What an operator does with its inputs, as far as following weights depends on it.
enum class Combination : uint8_t { General, Sum, Opaque };

// A call that had a marked tensor among its arguments. `changed` are the inputs that it wrote in place.
struct FollowedCall {
  Slice<const at::Tensor*> inputs, changed, results;
  Combination combination;
};
static_assert(sizeof(FollowedCall) == 56);

// One result of a shape function.
struct ResultShape {
  int32_t like = -1;  // the argument that gives dtype and layout; -1: an undefined tensor
  int8_t dtype = -1;  // -1: that argument's
  Slice<int64_t> shape;
};
static_assert(sizeof(ResultShape) == 24);

// What tch's `no_grad` and `autocast` set on a thread.
struct Modes {
  bool grad, cuda_autocast;
  int32_t autocast_nesting;
};
static_assert(sizeof(Modes) == 8);

enum class Refusal : uint8_t { Read, Write, NoShape, Save, Outlived, GaveNan, MissedAutocast };

// Why a checkpointed segment cannot give back its activations.
enum class DifferenceKind : uint8_t {
  InputChanged,
  ReadChanged,
  SavedChanged,
  SavedCount,
  SavedShape,
  SavedValues,
  ReturnedCount,
  ReturnedShape,
  ReturnedValues,
  Draws,
  HiddenRandomState,
  MadeByRecompute,
  StateReplaced,
};

// The calls into Rust. None of them unwinds.
struct Callbacks {
  bool (*observe)(const FinishedCall*, uint64_t count);  // true if the count wants to watch the call's autograd node
  bool (*has_user_formula)(const void* op, uint64_t count);
  void (*failed)(Slice<char> message);
  void (*copied)(const at::Tensor* from, const at::Tensor* to);
  bool (*followed)(const FollowedCall*);  // true if a count has yet to see a use of its weights
  bool (*is_computed)(const at::Tensor*);  // from a weight, in any count
  void (*replaced)(const at::Tensor* target, const at::Tensor* data);
  void (*embedded)(const at::Tensor* table);
  void (*watch)(const at::Tensor* result);
  MeasuredOperator (*describe_measured)(Slice<char> name, bool is_view, bool is_mutable);
  void (*measured)(const MeasuredCall*);
};
static_assert(sizeof(Callbacks) == 88);
inline Callbacks rust;

// Those of checkpoints and dry runs.
struct LinkedCallbacks {
  bool (*recompute)(const void* forward, Slice<const at::Tensor*> inputs, std::vector<at::Tensor>* outputs, std::string* error);
  void (*explain)(DifferenceKind, Slice<char> first, Slice<char> again, std::string* message);
  void (*release)(void* forward);
  bool (*shape)(const void* function, Slice<Value> arguments, void* results);
  void (*refuse)(Refusal, Slice<char> op, std::string* message);
  bool (*tap)(const void* tap, bool are_results, Slice<char> op, Slice<const at::Tensor*> tensors);
  void (*skipped)(Slice<char> op);
};
static_assert(sizeof(LinkedCallbacks) == 56);
inline LinkedCallbacks linked_rust;

// Whether this is the build that tch programs link. The other one is loaded into a running Python.
#ifdef TCH_FLOPS_LINKED
constexpr bool kIsLinked = true;
#else
constexpr bool kIsLinked = false;
#endif

inline thread_local std::string last_error;

// Call it in a `catch`.
C10_NOINLINE inline void keep_exception() noexcept {
  try {
    throw;
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
  } catch (const std::exception& error) {
    last_error = error.what();
  } catch (...) {
    last_error = "an unknown C++ exception";
  }
}

// Runs the body of an export, and keeps an exception as `last_error`.
template <class Body>
bool protect(Body&& body) noexcept {
  try {
    body();
    return true;
  } catch (...) {
    keep_exception();
    return false;
  }
}

// Gives a variable a value for the life of a block.
template <class T>
class ScopedValue {
 public:
  ScopedValue(T& variable, T value) : variable_(variable), old_(std::exchange(variable, value)) {}
  ScopedValue(const ScopedValue&) = delete;
  ~ScopedValue() { variable_ = old_; }

 private:
  T& variable_;
  T old_;
};

}  // namespace tch_flops
