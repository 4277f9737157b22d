// The loss of a row of token ids, in C++17.    loss FOLDER ID ID ...
#include <onnxruntime_cxx_api.h>

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

static int64_t parse_id(const std::string& word) {
  int64_t id = -1;
  const char* end = word.data() + word.size();
  if (std::from_chars(word.data(), end, id).ptr != end || id < 0) throw std::runtime_error(word + " is no token id.");
  return id;
}

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("Usage: loss FOLDER ID ID ...  (at least 2 ids: the first is not scored)");
  std::vector<int64_t> ids;
  for (int i = 2; i < argc; ++i) ids.push_back(parse_id(argv[i]));
  std::vector<int64_t> mask(ids.size(), 1);

  // Given a path, ONNX Runtime finds model.onnx.data beside it.
  Ort::Env env;
  Ort::Session session(env, (std::filesystem::path(argv[1]) / "model.onnx").c_str(), Ort::SessionOptions());

  const int64_t shape[] = {1, static_cast<int64_t>(ids.size())};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const auto row = [&](std::vector<int64_t>& values) {
    return Ort::Value::CreateTensor<int64_t>(memory, values.data(), values.size(), shape, 2);
  };
  const char* input_names[] = {"input_ids", "attention_mask", "labels"};
  const Ort::Value inputs[] = {row(ids), row(mask), row(ids)};
  const char* output_names[] = {"loss", "token_count"};
  const auto outputs = session.Run(Ort::RunOptions(), input_names, inputs, 3, output_names, 2);

  const float loss = *outputs[0].GetTensorData<float>();
  const long long count = *outputs[1].GetTensorData<int64_t>();
  if (count != shape[1] - 1) throw std::runtime_error("This example takes a causal model, without --no-shift.");
  if (std::isnan(loss)) throw std::runtime_error("The loss is NaN: an id or a position is outside the model's tables.");
  std::printf("loss %.5f\ntokens %lld\n", loss, count);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
