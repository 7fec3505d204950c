// The products that a selective recompute does not run: those whose results were kept, and those that are not needed.
#pragma once

#include "kept_results.h"
#include "needed_products.h"

namespace tch_flops {

struct SegmentOptions {
  bool keeps_products = false, stops_early = false;

  bool is_selective() const { return keeps_products || stops_early; }
};

// One product of a first run. With neither `kept` nor `placeholder`, a recompute runs it.
struct Product {
  CallHash hash;
  size_t slots_before;  // autograd saves a product's operands before it runs
  std::shared_ptr<KeptResults> kept;
  at::Tensor placeholder;  // the layout of its result

  bool can_be_skipped() const { return kept || placeholder.defined(); }
};

// Follows the products of a selective first run.
class ProductRecorder {
 public:
  explicit ProductRecorder(SegmentOptions options) : options_(options) {}

  // `kept` may be for a segment around this one, or inside it.
  void add(const c10::OperatorHandle& op, CallHash hash, size_t slots_before, c10::ArrayRef<c10::IValue> results, std::shared_ptr<KeptResults> kept) {
    bool gives_one_tensor = results.size() == 1 && results[0].isTensor() && results[0].toTensor().defined();
    bool can_be_nan = gives_one_tensor && is_strided(results[0].toTensor()) && results[0].toTensor().is_floating_point();
    if (kept && options_.keeps_products) kept->each([&](const at::Tensor& tensor) { sharing_.insert_or_assign(data_id(tensor), kept); });
    products_.push_back({hash, slots_before, std::move(kept), can_be_nan ? layout_of(results[0].toTensor()) : at::Tensor()});
    in_this_call_ = &op.schema();
  }

  void before_write(const at::Tensor& target) {
    if (auto entry = sharing_.extract(data_id(target))) entry.mapped()->move_to_copy(entry.key());
  }

  void end_call(const NeededProducts::Call& call) {
    const auto* product = std::exchange(in_this_call_, nullptr);
    needed_.add_call(call, product ? products_.size() : 0, product == &call.op.schema());
  }

  void need_all_so_far() { needed_.need(products_.size()); }
  void need_all() { needed_.need(NeededProducts::kAll); }

  // Decides what a recompute does for each product. Backward may ask it for `saved`, the last of which is at `last_slot`.
  std::vector<Product> end(const std::vector<at::Tensor>& saved, size_t last_slot, const std::vector<at::Tensor>& outputs) {
    Holders holders;
    for (const auto& tensor : saved) {
      holders.add(tensor);
      needed_.need(needed_.source_of(tensor));
    }
    for (size_t i = 0; i < products_.size(); ++i) {
      if (products_[i].slots_before <= last_slot) needed_.need(i + 1);
      if (products_[i].kept) products_[i].kept->each([&](const at::Tensor& tensor) { holders.add(tensor); });
    }
    needed_.end_first_run(outputs, holders);
    for (size_t i = 0; i < products_.size(); ++i) decide(products_[i], /*is_needed=*/i < needed_.count(), holders);
    sharing_.clear();
    return std::move(products_);
  }

  // Whether a recompute makes this output from true values. Ask it after `end`.
  bool is_made_again(const at::Tensor& output) const { return !has_untrue_results_ || needed_.source_of(output) <= needed_.count(); }

 private:
  void decide(Product& product, bool is_needed, const Holders& holders) {
    if (is_needed || !options_.stops_early) product.placeholder.reset();
    has_untrue_results_ |= product.placeholder.defined();
    if (product.kept && (product.placeholder.defined() || !options_.keeps_products || product.kept->missed_a_write())) product.kept.reset();
    if (!product.kept) return;
    // The program can write to a result that it holds, such as an output, where no segment sees it.
    std::vector<DataId> shared;
    product.kept->each([&](const at::Tensor& tensor) {
      if (holders.has_other(data_id(tensor), WeakData(tensor))) shared.push_back(data_id(tensor));
    });
    if (is_needed) {
      for (DataId data : shared) product.kept->move_to_copy(data);
    } else {
      has_untrue_results_ |= !shared.empty();
    }
  }

  SegmentOptions options_;
  std::vector<Product> products_;
  NeededProducts needed_;
  std::unordered_map<DataId, std::shared_ptr<KeptResults>> sharing_;  // by the data that they share with the program
  const c10::FunctionSchema* in_this_call_ = nullptr;                 // the last product of the user's current call
  bool has_untrue_results_ = false;
};

// A segment's products. Backward calls on several threads may take from them.
struct RecordedProducts {
  std::mutex mutex;
  std::vector<Product> list;

  bool can_skip_any() const {
    return std::any_of(list.begin(), list.end(), [](const Product& product) { return product.can_be_skipped(); });
  }
};

// Pairs a recompute's products with the first run's, in order, and gives the results of those that need not run.
class ProductSkipper {
 public:
  // With `is_last_use` each kept result is handed over, and so freed as backward goes.
  ProductSkipper(RecordedProducts& first, bool is_last_use) : first_(first), is_last_use_(is_last_use) {}

  // What stands for the next product. Empty if that has to run.
  std::optional<Product> skip_next(CallHash hash) {
    std::lock_guard lock(first_.mutex);
    has_differed_ |= next_ == first_.list.size() || first_.list[next_].hash != hash;
    if (has_differed_) return std::nullopt;
    Product product = first_.list[next_];
    if (is_last_use_) first_.list[next_].kept.reset();
    ++next_;
    if (is_inside_a_formula() || !product.can_be_skipped()) return std::nullopt;
    has_skipped_ = true;
    return product;
  }

  std::vector<c10::IValue> results_of(const Product& skipped) const {
    if (skipped.kept) return skipped.kept->for_recompute(is_last_use_ && skipped.kept.use_count() == 1);
    return {measured_nan(skipped.placeholder)};
  }

  bool has_skipped() const { return has_skipped_; }
  bool had_the_same_products() const { return !has_differed_ && next_ == first_.list.size(); }

 private:
  // A count with the user's formula for an operator is off while the parts run, and then charges all of them.
  bool is_inside_a_formula() const { return count_tags().counts.size() < counts_at_start_; }

  RecordedProducts& first_;
  const bool is_last_use_;
  const size_t counts_at_start_ = count_tags().counts.size();
  size_t next_ = 0;
  bool has_differed_ = false, has_skipped_ = false;
};

}  // namespace tch_flops
