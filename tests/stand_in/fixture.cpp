#include "tests/stand_in/fixture.h"

namespace stand_in::testing {

void expect_violations(std::string_view tags, int line) {
  std::string seen;
  std::string texts;
  for (const std::string& text : take_violations()) {
    seen.append(seen.empty() ? "" : " ").append(text, 0, text.find(':'));
    texts.append("\n").append(text);
  }
  EXPECT_EQ(seen, tags) << "on line " << line << texts;
}

void expect(CUresult result, int expected, std::string_view tags, int line) {
  EXPECT_EQ(result, expected) << "on line " << line;
  expect_violations(tags, line);
}

void ok(CUresult result, int line) {
  expect(result, CUDA_SUCCESS, "", line);
}

}  // namespace stand_in::testing
