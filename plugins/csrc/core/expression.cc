#include "core/expression.h"

#include <sstream>

namespace trt_attn {
namespace {

struct Integers {
  const Tensors& inputs;

  int64_t Constant(int64_t value) const { return value; }
  int64_t Size(size_t input, size_t axis) const { return inputs.at(input).shape.at(axis); }
  int64_t Apply(char operation, int64_t left, int64_t right) const {
    if (operation == '/' && right <= 0) throw std::runtime_error("a launch divides by " + std::to_string(right));
    return operation == '+' ? left + right : operation == '*' ? left * right : left / right;
  }
};

}  // namespace

std::vector<std::string> Split(const std::string& text, char separator) {
  std::vector<std::string> words;
  std::istringstream stream(text);
  for (std::string word; std::getline(stream, word, separator);)
    if (!word.empty()) words.push_back(word);
  return words;
}

Expression::Expression(const std::string& postfix, const Tensors& inputs) {
  int depth = 0;
  for (const std::string& word : Split(postfix, ',')) {
    if (word == "+" || word == "*" || word == "/") {
      if (--depth < 1) throw std::invalid_argument(postfix);
      terms_.push_back({word[0]});
      continue;
    }
    ++depth;
    if (const size_t dot = word.find('.'); dot == std::string::npos) {
      terms_.push_back({kConstant, std::stoll(word)});
    } else {
      terms_.push_back({kSize, std::stoll(word), std::stoul(word.substr(dot + 1))});
      if (terms_.back().axis >= inputs.at(terms_.back().value).shape.size()) throw std::invalid_argument(postfix);
    }
  }
  if (depth != 1) throw std::invalid_argument(postfix);
}

int64_t Expression::operator()(const Tensors& inputs) const { return Fold(Integers{inputs}); }

}  // namespace trt_attn
