// Exports that read or set the state of the calling thread.
#include <ATen/autocast_mode.h>

#include "deliver.h"

namespace tch_flops {

// It has no getter.
inline int autocast_nesting() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting();
}

// The linked build has it. It registers the kernels that make measuring quick.
void prepare_measuring();

namespace exported {

Context context() noexcept { return context_of(count_tags()); }

void set_tag(uint64_t tag, bool on) noexcept {
  if constexpr (kIsLinked) {
    if (on && measures(tag)) prepare_measuring();
  }
  tch_flops::set_tag(tag, on);
  if (!kIsLinked || !on || kind_of(tag) != TagKind::Count) return;
  set_awaits_a_use_of_weights(true);
  // Autocast may hold casts that were made before this count, which has not seen where they came from.
  bool is_autocast_on = !c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(kAutocastKeys);
  if (is_autocast_on || autocast_nesting() > 0) see_products_from_above();
}

// This thread's tag at `index`, or 0 past the end.
uint64_t tag_at(size_t index) noexcept {
  auto tags = thread_tags();
  return index < tags.size() ? tags[index] : 0;
}

// Hides this thread's operators from counts, segments and dry runs. Inside a kernel it also turns autograd back on,
// so that the user's code works as it would outside. Gives the state for `reveal` to put back.
uint64_t hide() noexcept {
  if (!kIsLinked) return std::exchange(is_hidden, true);
  auto keys = c10::impl::tls_local_dispatch_key_set();
  auto before = keys.excluded_;
  if (!c10::InferenceMode::is_enabled()) keys.excluded_ = keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  keys.excluded_ = keys.excluded_ | kOurKeys;
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  return before.raw_repr();
}

void reveal(uint64_t state) noexcept {
  if (!kIsLinked) return void(is_hidden = state);
  auto keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = c10::DispatchKeySet(c10::DispatchKeySet::RAW, state);
  c10::impl::_force_tls_local_dispatch_key_set(keys);
}

bool visible() noexcept { return is_visible(); }

bool grad_enabled() noexcept { return c10::GradMode::is_enabled(); }

Modes modes() noexcept { return {c10::GradMode::is_enabled(), at::autocast::is_autocast_enabled(at::kCUDA), autocast_nesting()}; }

void set_modes(Modes wanted) noexcept {
  c10::GradMode::set_enabled(wanted.grad);
  at::autocast::set_autocast_enabled(at::kCUDA, wanted.cuda_autocast);
  while (modes().autocast_nesting > wanted.autocast_nesting) {
    if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  }
}

bool set_cpu_autocast(bool on) noexcept {
  bool was = at::autocast::is_autocast_enabled(at::kCPU);
  at::autocast::set_autocast_enabled(at::kCPU, on);
  if (!on) at::autocast::clear_cache();
  return was;
}

Slice<char> last_error() noexcept { return slice_of(tch_flops::last_error); }
void set_text(std::string* text, Slice<char> value) noexcept { text->assign(value.data, value.size); }

}  // namespace exported
}  // namespace tch_flops
