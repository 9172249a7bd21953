#include "core/launch_file.h"

#include <algorithm>
#include <sstream>

namespace trt_attn {
namespace {

using Words = std::vector<std::string>;

template <class T>
T& Last(std::vector<T>& items) {
  return items.at(items.size() - 1);
}

template <class Number>
std::vector<Number> ParseSizes(const std::string& text) {
  std::vector<Number> sizes;
  for (const std::string& size : Split(text, ',')) sizes.push_back(std::stoll(size));
  return sizes;
}

std::vector<Expression> ParseExpressions(const std::string& text, const LaunchFile& file) {
  std::vector<Expression> expressions;
  for (const std::string& postfix : Split(text, ';')) expressions.emplace_back(postfix, file.inputs);
  return expressions;
}

DType ParseDType(const std::string& word) { return static_cast<DType>(std::stoi(word)); }
unsigned ParseCount(const std::string& word) { return std::stoul(word); }
PointerIndex ParsePointer(const std::string& word) { return {std::stoul(word.substr(1))}; }

StoredKernel ParseKernel(const Words& words, const LaunchFile& file) {
  StoredKernel kernel{words.at(1), words.at(2), ParseCount(words.at(3)), ParseCount(words.at(4)), {words.at(5), file.inputs}};
  if (kernel.cubin.find('/') != std::string::npos) throw std::invalid_argument(kernel.cubin);
  for (auto word = words.begin() + 6; word != words.end(); ++word) {
    if (word->front() == '@') kernel.arguments.emplace_back(ParsePointer(*word));
    else kernel.arguments.emplace_back(Expression(*word, file.inputs));
  }
  return kernel;
}

StoredTensorMap ParseTensorMap(const Words& words, const LaunchFile& file) {
  StoredTensorMap map{ParsePointer(words.at(1)),           std::stoull(words.at(2)),
                      ParseCount(words.at(3)),             ParseCount(words.at(4)),
                      ParseExpressions(words.at(5), file), ParseExpressions(words.at(6), file),
                      ParseSizes<uint32_t>(words.at(7))};
  if (map.box.size() != map.sizes.size() || map.strides.size() + 1 != map.sizes.size())
    throw std::invalid_argument("a tensor map's ranks differ");
  return map;
}

void ParseLine(const std::string& line, LaunchFile& file) {
  const Words words = Split(line, ' ');
  const std::string& kind = words.at(0);
  if (kind == "node") {
    file.node = line.substr(kind.size() + 1);
  } else if (kind == "input") {
    file.inputs.push_back({ParseDType(words.at(1)), ParseSizes<int64_t>(words.at(2))});
    if (words.size() > 3) {
      file.sample.push_back({ParseDType(words[1]), ParseSizes<int64_t>(words[3])});
      file.gains.push_back(std::stoi(words.at(4)));
    }
  } else if (kind == "limits") {
    for (size_t i = 1; i < words.size(); ++i) {
      std::istringstream number(words[i]);
      number.imbue(std::locale::classic());  // the host may have set one with a decimal comma
      number >> file.limits.emplace_back();
    }
  } else if (kind == "output") {
    file.outputs.push_back({ParseDType(words.at(1)), ParseExpressions(words.at(2), file)});
  } else if (kind == "cubin") {
    file.cubins.emplace_back(words.at(1), std::stoul(words.at(2)));
  } else if (kind == "variant") {
    std::vector<Expression> sizes{Expression(words.at(1), file.inputs)};
    for (size_t i = 2; i < words.size(); ++i) sizes.emplace_back(words[i], file.inputs);
    file.variants.push_back({sizes});
  } else if (kind == "kernel") {
    Last(file.variants).kernels.push_back(ParseKernel(words, file));
  } else if (kind == "grid") {
    StoredKernel& kernel = Last(Last(file.variants).kernels);
    kernel.cluster = ParseCount(words.at(1)), kernel.persistent = ParseCount(words.at(2));
    if (!kernel.cluster) throw std::invalid_argument(line);
  } else if (kind == "map") {
    Last(Last(file.variants).kernels).tensor_maps.push_back(ParseTensorMap(words, file));
  } else {
    throw std::invalid_argument(kind);
  }
}

}  // namespace

LaunchFile::LaunchFile(const std::string& text) {
  std::istringstream stream(text);
  std::string line;
  if (!std::getline(stream, line) || line != "trt-attn-launch 1") throw std::invalid_argument(line);
  while (std::getline(stream, line)) {
    if (stream.eof()) throw std::invalid_argument(line);  // cut short within a line
    ParseLine(line, *this);
  }
  const auto empty = [](const StoredVariant& variant) { return variant.kernels.empty(); };
  if (variants.empty() || std::any_of(variants.begin(), variants.end(), empty)) throw std::invalid_argument("no kernel");
}

bool LaunchFile::Accepts(const Tensors& tensors) const {
  return std::equal(inputs.begin(), inputs.end(), tensors.begin(), tensors.end(), [](const auto& mine, const auto& x) {
    const auto fits = [](int64_t wanted, int64_t size) { return wanted == -1 || wanted == size; };
    return mine.dtype == x.dtype && std::equal(mine.shape.begin(), mine.shape.end(), x.shape.begin(), x.shape.end(), fits);
  });
}

}  // namespace trt_attn
