// Integer arithmetic on the inputs' sizes, stored in postfix: "0.1,127,+,128,/" is (size 1 of input 0 + 127) / 128.
#pragma once

#include <stdexcept>

#include "core/contract.h"

namespace trt_attn {

std::vector<std::string> Split(const std::string& text, char separator);

class Expression {
 public:
  // Throws std::logic_error unless the text is one whole expression on the axes of `inputs`.
  Expression(const std::string& postfix, const Tensors& inputs);

  // On any kind of value: `algebra` has Constant(value), Size(input, axis) and Apply(operation, left, right).
  template <class Algebra>
  auto Fold(const Algebra& algebra) const {
    std::vector<decltype(algebra.Constant(0))> stack;
    for (const Term& term : terms_) {
      if (term.kind == kConstant) {
        stack.push_back(algebra.Constant(term.value));
      } else if (term.kind == kSize) {
        stack.push_back(algebra.Size(term.value, term.axis));
      } else {
        const auto right = stack.back();
        stack.pop_back();
        stack.back() = algebra.Apply(term.kind, stack.back(), right);
      }
    }
    return stack.back();
  }

  int64_t operator()(const Tensors& inputs) const;

 private:
  static constexpr char kConstant = 'c', kSize = 's';
  struct Term {
    char kind;  // one of those, or + * /
    int64_t value = 0;
    size_t axis = 0;
  };
  std::vector<Term> terms_;
};

}  // namespace trt_attn
