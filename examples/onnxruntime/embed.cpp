// Runs a BERT model under ONNX Runtime on the CPU, with batches of varying size. It prints a hash
// of all the outputs, the time and the peak of resident memory, and under tallyalloc the ledger
// too.
//
// usage: embed MODEL.onnx tallyalloc|arena [BATCHES]
// onnx/model.onnx of Xenova/all-MiniLM-L6-v2, on the Hugging Face Hub, is such a model.
#include <sys/resource.h>
#include <tallyalloc/onnxruntime.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace {

/// Gives a hash of the output.
std::size_t embed_batch(Ort::Session& session, std::mt19937& random) {
  const std::array shape{std::uniform_int_distribution<std::int64_t>(1, 16)(random),
                         std::uniform_int_distribution<std::int64_t>(8, 256)(random)};
  const auto count = static_cast<std::size_t>(shape[0] * shape[1]);
  std::vector<std::int64_t> tokens(count);
  for (std::int64_t& it : tokens)
    it = std::uniform_int_distribution<std::int64_t>(0, 29999)(random);
  std::vector<std::int64_t> ones(count, 1);
  std::vector<std::int64_t> zeros(count, 0);

  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const auto tensor = [&](std::vector<std::int64_t>& values) {
    return Ort::Value::CreateTensor(memory, values.data(), count, shape.data(), shape.size());
  };
  const std::array inputs{tensor(tokens), tensor(ones), tensor(zeros)};
  const std::array names{"input_ids", "attention_mask", "token_type_ids"};
  const char* const wanted = "last_hidden_state";
  const auto outputs =
      session.Run(Ort::RunOptions(), names.data(), inputs.data(), inputs.size(), &wanted, 1);
  return std::hash<std::string_view>()(
      {static_cast<const char*>(outputs[0].GetTensorRawData()), outputs[0].GetTensorSizeInBytes()});
}

void serve(const char* model, bool with_tallyalloc, int batches) {
  auto allocator = tally::OnnxAllocator::host();  // before the Env, so that it lasts longer
  Ort::Env env;
  Ort::SessionOptions options;
  if (with_tallyalloc) {
    env.RegisterAllocator(&allocator);
    options.AddConfigEntry("session.use_env_allocators", "1");
  }
  // A pattern takes one large block for each shape that recurs, which suits only fixed shapes.
  options.DisableMemPattern();
  Ort::Session session(env, model, options);

  std::mt19937 random(1);
  std::size_t hash = 0;
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < batches; ++i) hash = 31 * hash + embed_batch(session, random);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;

  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  std::printf("outputs %zx\nseconds %.3f\npeak_resident_mib %ld\n", hash, time.count(),
              usage.ru_maxrss / 1024);
  if (with_tallyalloc) tally_print_summary(stdout);
}

}  // namespace

int main(int count, char** arguments) try {
  const std::string_view choice = count > 2 ? arguments[2] : "";
  if (choice != "tallyalloc" && choice != "arena") {
    std::fprintf(stderr, "usage: embed MODEL.onnx tallyalloc|arena [BATCHES]\n");
    return 2;
  }
  serve(arguments[1], choice == "tallyalloc", count > 3 ? std::stoi(arguments[3]) : 60);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
