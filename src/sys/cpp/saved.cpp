// Hands the tensors that autograd saves to Rust, which may drop them and make them again.
#include <torch/csrc/autograd/engine.h>

#include "boundary.h"
#include "versions.h"

namespace tch_flops {
namespace {

namespace autograd = torch::autograd;

// Not carried to other threads: what they save comes in no fixed order, so it is simply kept.
thread_local const void* current_saver = nullptr;
autograd::Engine* real_engine = nullptr;

class SavedInRust final : public autograd::SavedVariableHooks {
 public:
  ~SavedInRust() override {
    if (saved_) rust.release(saved_);
  }

  void call_pack_hook(const at::Tensor& tensor) override {
    saved_ = rust.pack(current_saver, &tensor);
    if (!saved_) throw std::runtime_error("a checkpoint could not take a saved tensor");
  }

  // A plain exception reaches tch without the stack dump that a c10::Error carries.
  at::Tensor call_unpack_hook() override {
    std::string error;
    std::unique_ptr<at::Tensor> tensor(rust.unpack(saved_, &error));
    if (!tensor) throw std::runtime_error(error);
    return *tensor;
  }

 private:
  void* saved_ = nullptr;
};

// libtorch asks the default engine for saved-tensor hooks. All else goes to the real one.
struct SavingEngine final : autograd::Engine {
  std::unique_ptr<autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return std::make_unique<SavedInRust>();
  }
  autograd::variable_list execute(const autograd::edge_list& roots, const autograd::variable_list& inputs, bool keep_graph,
                                  bool create_graph, bool accumulate, const autograd::edge_list& outputs) override {
    return real_engine->execute(roots, inputs, keep_graph, create_graph, accumulate, outputs);
  }
  std::unique_ptr<autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return real_engine->make_anomaly_metadata();
  }
};

autograd::Engine& default_engine() {
  static auto* saving = new SavingEngine;
  return current_saver ? *saving : *real_engine;
}

}  // namespace

extern "C" const void* tf_swap_saver(const void* saver) noexcept {
  static std::once_flag installed;
  std::call_once(installed, [] {
    real_engine = &autograd::Engine::get_default_engine();
    autograd::set_default_engine_stub(default_engine);
  });
  return std::exchange(current_saver, saver);
}

extern "C" const void* tf_saver() noexcept { return current_saver; }

}  // namespace tch_flops
