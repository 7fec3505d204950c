// Records what a checkpointed segment depends on, and gives a second run the same surroundings.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <unordered_set>

#include "carry.h"
#include "effects.h"

namespace tch_flops {

struct Autocast {
  static constexpr at::DeviceType kDevices[] = {at::kCPU, at::kCUDA};
  bool enabled[2];
  at::ScalarType dtype[2];
  bool cache;

  static Autocast now() {
    Autocast state;
    for (int i : {0, 1}) {
      state.enabled[i] = at::autocast::is_autocast_enabled(kDevices[i]);
      state.dtype[i] = at::autocast::get_autocast_dtype(kDevices[i]);
    }
    state.cache = at::autocast::is_autocast_cache_enabled();
    return state;
  }

  void apply() const {
    for (int i : {0, 1}) {
      at::autocast::set_autocast_enabled(kDevices[i], enabled[i]);
      at::autocast::set_autocast_dtype(kDevices[i], dtype[i]);
    }
    at::autocast::set_autocast_cache_enabled(cache);
  }
};

at::Generator default_generator(c10::Device device) { return at::globalContext().defaultGenerator(device); }

at::Generator copy_of(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  return generator.clone();
}

at::Tensor state_of(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_state(at::Generator generator, const at::Tensor& state) {
  std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

bool same_state(const at::Tensor& a, const at::Tensor& b) {
  return a.nbytes() == b.nbytes() && std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

// Work of our own, which no counter, segment or autograd graph should see.
struct Unseen {
  c10::impl::ExcludeDispatchKeyGuard keys{kOurKeys};
  c10::AutoGradMode grad{false};
};

// A copy of a tensor's whole storage.
at::Tensor bytes_of(const at::Tensor& tensor) {
  Unseen unseen;
  return at::empty({0}, tensor.options().dtype(at::kByte)).set_(tensor.storage()).clone();
}

// A few of a weight's bytes. libtorch's SGD writes through `.data()`, which no version counter sees.
at::Tensor sample_of(const at::Tensor& weight) {
  constexpr int64_t kSamples = 64;
  Unseen unseen;
  int64_t count = std::min(weight.numel(), kSamples);
  return weight.tensor_data().as_strided({count}, {weight.numel() / count}).clone(at::MemoryFormat::Contiguous).view(at::kByte);
}

// What the first run saw. It holds no activation.
struct Recording {
  struct Read {
    c10::VariableVersion counter;
    uint32_t version;
    const c10::StorageImpl* storage;
    std::vector<int64_t> shape;
    WeakTensor tensor;
    bool requires_grad;
    at::Tensor sample;  // of a trainable weight
  };
  struct Outside {
    WeakStorage pin;    // keeps the address from being used again
    at::Tensor before;  // the bytes that the segment overwrote, if it did
  };
  struct DeviceDraws {
    c10::Device device;
    at::Tensor start, end;
  };
  Autocast autocast = Autocast::now();
  std::optional<at::Generator> cpu_start, cpu_end;
  std::vector<DeviceDraws> devices;
  size_t draws = 0;
  bool hidden_random_state = false;
  std::unordered_map<const c10::TensorImpl*, Read> reads;
  std::unordered_map<const c10::StorageImpl*, Outside> outside;
};

// One run of a segment: the first, which fills a recording, or a later one, which follows it.
struct Run {
  std::shared_ptr<Recording> recording;
  bool replays = false;
  std::shared_ptr<Run> parent;  // the segment around a first run
  std::mutex mutex;
  size_t draws = 0;
  std::unordered_set<const c10::StorageImpl*> made;
  // A replay draws from its own generator and writes to its own copies, so it disturbs nothing.
  std::optional<at::Generator> cpu;
  std::unordered_map<const c10::StorageImpl*, at::Tensor> scratch;

  Run* replay() { return replays ? this : parent ? parent->replay() : nullptr; }
  at::Generator cpu_generator() { return replay() ? *replay()->cpu : default_generator(at::kCPU); }

  template <class Visit>
  void each_first_run(Visit&& visit) {
    for (Run* run = this; run && !run->replays; run = run->parent.get()) {
      std::lock_guard lock(run->mutex);
      visit(*run);
    }
  }

  void note_argument(const at::Tensor& tensor, bool written) {
    const auto* storage = storage_of(tensor);
    auto* impl = tensor.unsafeGetTensorImpl();
    if (!storage || made.count(storage) || impl->is_wrapped_number() || tensor.is_inference() || tensor.is_nested()) return;
    auto& outside = recording->outside.try_emplace(storage, Recording::Outside{tensor.storage().getWeakStorageImpl(), {}}).first->second;
    if (written && !tensor.requires_grad() && !outside.before.defined()) outside.before = bytes_of(tensor);
    if (!recording->reads.count(impl)) {
      const auto& counter = impl->version_counter();
      bool sampled = tensor.requires_grad() && tensor.is_leaf() && tensor.numel() > 0 && tensor.is_non_overlapping_and_dense();
      recording->reads.emplace(impl, Recording::Read{counter, counter.current_version(), storage, tensor.sizes().vec(),
                                                     WeakTensor(tensor.getIntrusivePtr()), tensor.requires_grad(),
                                                     sampled ? sample_of(tensor) : at::Tensor()});
    }
  }

  void note_result(const at::Tensor& tensor) {
    const auto* storage = storage_of(tensor);
    if (storage && !recording->outside.count(storage)) made.insert(storage);
  }

  // The argument as the first run saw it: frozen or not as it was then, and on a copy if the replay writes to it.
  at::Tensor redirected(const at::Tensor& tensor, bool written) {
    std::lock_guard lock(mutex);
    auto read = recording->reads.find(tensor.unsafeGetTensorImpl());
    if (read != recording->reads.end() && tensor.is_leaf() && read->second.requires_grad != tensor.requires_grad()) {
      return tensor.tensor_data().set_requires_grad(read->second.requires_grad);
    }
    const auto* storage = storage_of(tensor);
    // Such as a gradient that a backward inside the first run made.
    if (written && storage && !tensor.requires_grad() && !tensor.is_nested() && !made.count(storage) && !scratch.count(storage)) {
      made.insert(storage_of(scratch.emplace(storage, bytes_of(tensor)).first->second));
    }
    auto found = scratch.find(storage);
    if (found == scratch.end()) return tensor;
    Unseen unseen;
    return at::empty({0}, tensor.options()).set_(found->second.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }

  void note_draw(const c10::OperatorHandle& op, const Arguments& arguments) {
    auto* generator = arguments.find("generator");
    bool seeded = op.hasTag(at::Tag::nondeterministic_seeded) && !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    if (!generator && !seeded) return;
    auto device = arguments.device();
    // On the CPU every draw ends in an operator that takes a generator. Other kernels use their device's.
    bool idle = arguments.is_zero("dropout_p") || arguments.is_zero("dropout") || arguments.is_false("train");
    if (device.is_meta() || (device.is_cpu() ? !generator : idle)) return;
    if (device.is_cpu() && generator->isNone() && replay()) *generator = cpu_generator();
    for (Run* run = this; run; run = run->parent.get()) {
      std::lock_guard lock(run->mutex);
      ++run->draws;
    }
    if (device.is_cpu()) return;
    each_first_run([&](Run& run) {
      run.recording->hidden_random_state |= arguments.find("dropout_state") != nullptr;
      auto& devices = run.recording->devices;
      if (std::none_of(devices.begin(), devices.end(), [&](auto& known) { return known.device == device; })) {
        devices.push_back({device, state_of(default_generator(device)), {}});
      }
    });
  }
};

using CurrentRun = Travelling<Run, Cargo::Segment>;

// Runs one operator inside a segment. False if the thread is in none.
bool run_in_segment(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  auto run = CurrentRun::innermost();
  if (!run) return false;
  Arguments arguments(op, *stack);
  bool top = at_top_level;
  auto* replay = run->replay();
  c10::SmallVector<const c10::StorageImpl*, 8> given;
  for (size_t i = 0; top && i < arguments.size(); ++i) {
    if (replay) map_tensors(arguments[i], [&](const at::Tensor& tensor) { return replay->redirected(tensor, arguments.writes(i)); });
    each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      given.push_back(storage_of(tensor));
      // A later forward in training mode changes statistics, and no version counter sees it.
      bool copied = arguments.writes(i) || arguments.is_statistic(i);
      run->each_first_run([&](Run& first) { first.note_argument(tensor, copied); });
    });
  }
  run->note_draw(op, arguments);
  {
    Set inside(at_top_level, false);
    op.redispatchBoxed(keys & kBelowEveryOp, stack);
  }
  if (!top) return true;
  for (const auto& result : torch::jit::last(*stack, op.schema().returns().size())) {
    each_tensor(result, [&](const at::Tensor& tensor) {
      run->each_first_run([&](Run& first) { first.note_result(tensor); });
      if (!replay || std::count(given.begin(), given.end(), storage_of(tensor))) return;
      std::lock_guard lock(replay->mutex);
      replay->made.insert(storage_of(tensor));
    });
  }
  return true;
}

// A run in progress on this thread. Its destructor puts back all that the run changed.
struct ActiveRun {
  explicit ActiveRun(std::shared_ptr<Run> started) : run(started), current(std::move(started)) {
    // An optimised graph saves other tensors than the first run of the same script does.
    torch::jit::setGraphExecutorOptimize(false);
  }
  ~ActiveRun() {
    torch::jit::setGraphExecutorOptimize(optimised);
    if (!run->replays) return;
    autocast.apply();
    protect([&] {
      for (const auto& [device, state] : device_states) set_state(default_generator(device), state);
    });
  }

  std::shared_ptr<Run> run;
  CurrentRun current;
  Set<bool> top{at_top_level, true};
  c10::AutoGradMode grad{true};
  bool optimised = torch::jit::getGraphExecutorOptimize();
  Autocast autocast = Autocast::now();
  std::vector<std::pair<c10::Device, at::Tensor>> device_states;
};

enum class Verdict : uint8_t { Same, OtherDraws, OtherThreadDrew, HiddenRandomState };
using SharedRecording = std::shared_ptr<Recording>;

extern "C" {

// Starts a first run, or with a recording a replay. Null on failure.
ActiveRun* tf_run_begin(const SharedRecording* recording) noexcept {
  std::unique_ptr<ActiveRun> active;
  bool begun = protect([&] {
    auto run = std::make_shared<Run>();
    run->replays = recording;
    run->recording = recording ? *recording : std::make_shared<Recording>();
    if (!recording) {
      run->parent = CurrentRun::innermost();
      run->recording->cpu_start = copy_of(run->cpu_generator());
      active = std::make_unique<ActiveRun>(run);
      return;
    }
    const auto& first = **recording;
    run->cpu = copy_of(*first.cpu_start);
    for (const auto& [storage, outside] : first.outside) {
      Unseen unseen;
      if (outside.before.defined()) run->made.insert(storage_of(run->scratch[storage] = outside.before.clone()));
    }
    active = std::make_unique<ActiveRun>(run);
    // A cast cached now would keep the replay's graph alive, and hand it to later forwards.
    auto autocast = first.autocast;
    autocast.cache = false;
    autocast.apply();
    for (const auto& draws : first.devices) {
      active->device_states.emplace_back(draws.device, state_of(default_generator(draws.device)));
      set_state(default_generator(draws.device), draws.start);
    }
  });
  return begun ? active.release() : nullptr;
}

SharedRecording* tf_run_recording(const ActiveRun* active) noexcept { return new SharedRecording(active->run->recording); }

// Completes a first run's recording, or compares a replay with it.
bool tf_run_close(const ActiveRun* active, Verdict* verdict) noexcept {
  return protect([&] {
    auto& run = *active->run;
    auto& first = *run.recording;
    *verdict = Verdict::Same;
    if (!run.replays) {
      first.draws = run.draws;
      if (run.draws) first.cpu_end = copy_of(run.cpu_generator());
      for (auto& draws : first.devices) draws.end = state_of(default_generator(draws.device));
      return;
    }
    bool disturbed = std::any_of(first.devices.begin(), first.devices.end(), [](auto& draws) {
      return !same_state(state_of(default_generator(draws.device)), draws.end);
    });
    if (first.cpu_end) {
      auto end = state_of(*run.cpu);
      disturbed |= !same_state(end, state_of(*first.cpu_start)) && !same_state(end, state_of(*first.cpu_end));
    }
    if (disturbed) *verdict = Verdict::OtherThreadDrew;
    if (run.draws != first.draws) *verdict = Verdict::OtherDraws;
    if (first.hidden_random_state) *verdict = Verdict::HiddenRandomState;
  });
}

void tf_run_free(ActiveRun* active) noexcept { delete active; }

// Finds a tensor that the segment read from outside and that has changed since.
bool tf_recording_changed(const SharedRecording* recording, Slice<int64_t>* shape) noexcept {
  const Recording::Read* largest = nullptr;
  auto blame = [&](const Recording::Read& read) {
    if (!largest || read.shape > largest->shape) largest = &read;
  };
  std::vector<const Recording::Read*> sampled;
  std::vector<at::Tensor> before, now;
  protect([&] {
    Unseen unseen;
    for (const auto& [address, read] : (*recording)->reads) {
      at::Tensor tensor(read.tensor.lock());
      bool replayed_on_a_copy = (*recording)->outside.at(read.storage).before.defined();
      if ((tensor.defined() && storage_of(tensor) != read.storage) || (!replayed_on_a_copy && read.counter.current_version() != read.version)) {
        blame(read);
      } else if (tensor.defined() && read.sample.defined()) {
        sampled.push_back(&read), before.push_back(read.sample), now.push_back(sample_of(tensor));
      }
    }
    // One comparison for all, since each waits for the device.
    bool one_device = std::all_of(now.begin(), now.end(), [&](auto& sample) { return sample.device() == now[0].device(); });
    if (now.empty() || (one_device && at::cat(before).equal(at::cat(now)))) return;
    for (size_t i = 0; i < now.size(); ++i) {
      if (!before[i].equal(now[i])) blame(*sampled[i]);
    }
  });
  if (largest) *shape = {largest->shape.data(), largest->shape.size()};
  return largest;
}

void tf_recording_free(SharedRecording* recording) noexcept { delete recording; }

}  // extern "C"
}  // namespace tch_flops
