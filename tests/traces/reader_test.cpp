#include <gmock/gmock.h>

#include <iterator>

#include "tests/support/trace_text.h"

namespace tally::test {
namespace {

using namespace std::chrono_literals;
using Op = TraceEvent::Op;

const std::string kClean = kHeader + "5,alloc,7,1024,3\n6,free,7,,\n9,step,,,\n";
const std::vector<TraceEvent> kEvents{
    {.size = 1024, .stream = 1}, {.time = 1us, .op = Op::kFree}, {.time = 4us, .op = Op::kStep}};

auto is_refused_with(const std::string& words) {
  return testing::ThrowsMessage<TraceError>(testing::HasSubstr(words));
}

TEST(TraceReader, ReadsFormatVersion1) {
  EXPECT_EQ(trace_of(kClean).events, kEvents);
}

TEST(TraceReader, ReadsFormatVersion2) {
  const Trace trace = trace_of(
      "# tallyalloc trace 2\n"
      "time_us,op,id,size,stream,device,thread,pool\n"
      "0,pool_create,,,,cuda:1,0,4\n"
      "0,alloc,1,512,0,cuda:1,0,4\n"
      "0,record_stream,1,,2,cuda:1,1,\n"
      "0,release,,,,cpu:0,0,\n"
      "0,pool_release,,,,cuda:1,0,4\n");
  EXPECT_THAT(trace.devices, testing::ElementsAre("cuda:1", "cpu:0"));
  EXPECT_EQ(trace.events, (std::vector<TraceEvent>{{.pool = 1, .op = Op::kPoolCreate},
                                                   {.size = 512, .pool = 1},
                                                   {.stream = 1, .op = Op::kRecordStream},
                                                   {.device = 1, .op = Op::kRelease},
                                                   {.pool = 1, .op = Op::kPoolRelease}}));
}

TEST(TraceReader, ReadsThePausesOfVersion3AsFreesAndAllocations) {
  const Trace trace = trace_of(
      "# tallyalloc trace 3\n"
      "time_us,op,id,size,stream,device,thread,pool,region\n"
      "0,alloc,1,512,0,cuda:0,0,,weights\n"
      "0,alloc,2,600,0,cuda:0,0,,weights\n"
      "0,alloc,3,700,0,cuda:0,0,,\n"
      "0,pause,,1536,,cuda:0,0,,weights\n"
      "0,free,1,,,cuda:0,0,,\n"
      "0,resume,,1024,,cuda:0,0,,\n"
      "0,free,2,,,cuda:0,0,,\n"
      "0,bring_back,,0,,cuda:0,0,,\n");
  EXPECT_EQ(trace.events, (std::vector<TraceEvent>{{.size = 512},
                                                   {.size = 600, .block = 1},
                                                   {.size = 700, .block = 2},
                                                   {.op = Op::kFree},
                                                   {.block = 1, .op = Op::kFree},
                                                   {.op = Op::kRelease},
                                                   {.size = 600, .block = 3},
                                                   {.block = 3, .op = Op::kFree},
                                                   {.op = Op::kBringBack}}));
}

TEST(TraceReader, ReadsThePausesOfVersion4BlockByBlock) {
  const std::string start =
      "# tallyalloc trace 4\ntime_us,op,id,size,stream\n0,alloc,1,512,0\n0,alloc,2,600,0\n";
  EXPECT_EQ(
      trace_of(start + "0,drop,2,,\n0,release,,,\n0,resume,2,,\n0,pause,1,,\n0,free,1,,\n").events,
      (std::vector<TraceEvent>{{.size = 512},
                               {.size = 600, .block = 1},
                               {.block = 1, .op = Op::kFree},
                               {.op = Op::kRelease},
                               {.size = 600, .block = 2},
                               {.op = Op::kFree}}));
  EXPECT_THAT([&] { trace_of(start + "0,pause,3,,\n"); }, is_refused_with("pause of id 3"));
}

TEST(TraceReader, GivesTheSameForAFileAsPeopleSaveIt) {
  std::string utf16 = "\xFF\xFE";
  for (const char letter : kClean) utf16 += {letter, '\0'};
  const auto expect_same = [](const std::string& text) {
    EXPECT_EQ(trace_of(text).events, kEvents) << text;
  };
  expect_same(utf16);
  expect_same("\xEF\xBB\xBF" + kClean);
  expect_same("My trace, from Monday\n\n" + kClean + ",,,,\n\n");
  expect_same("time_us,op,id,size,stream\r\n5,alloc,7,1024,3\r\n6,free,7,,\r\n9,step,,,");
  expect_same("time_us;op;id;size;stream\r5;alloc;7;1024,0;3\r6;free;7\r9;step\r");
  expect_same(
      "Op\tSIZE\tnote\tid\tstream\ttime_us\n"
      "ALLOC\t1024.0\tx\t7\t3\t5\nfree\t\t\t7\t\t6\nstep\t\t\t\t\t9\n");
  expect_same(
      "\"time_us\", op ,id,size,stream,note\n"
      "5, \"alloc\",7,\"1024\",3,\"a, \"\"b\"\"\"\n6,free,7,,\n9,step,,,\n");
}

TEST(TraceReader, NamesTheLineAndTheCauseOfWhatIsWrong) {
  for (const auto& [row, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {"9,free,8,,", "free of id 8, which was never allocated"},
           {"9,alloc,1,8,0", "id 1 is allocated again"},
           {"9,alloc,2,1.05E+06,0", "size is '1.05E+06'"},
           {"9,alloc,2,1.000,0", "size is '1.000'"},
           {"9,alloc,2,-4,0", "size is '-4'"},
           {"9,alloc,2,18446744073709551616,0", "size is '18446744073709551616'"},
           {"9,alloc,2,1,024,0", "6 fields, but the header has 5"},
           {"9,alloc,2,10\n", "stream is missing"},
           {"9,alloc,2,10", "the file is cut off"},
           {"9,malloc\x1b,2,8,0", "op is 'malloc\\x1b'"},
           {"9999999999999999,step,,,", "time_us is 9999999999999999"},
           {"9,\"step,,,", "a field has a stray or unclosed quote"}}) {
    const std::string text = kHeader + "1,alloc,1,8,0\r\n" + row;
    EXPECT_THAT([&] { trace_of(text); }, is_refused_with(concat(".csv:3: ", cause)));
  }
}

TEST(TraceReader, RefusesWhatIsNoTraceOfAKnownFormat) {
  EXPECT_THAT([] { trace_of(""); }, is_refused_with("not a trace"));
  EXPECT_THAT([] { trace_of("time_us,op,id,bytes,stream\n"); },
              is_refused_with(":1: the header has no column 'size'"));
  EXPECT_THAT([] { trace_of("time_us,op,id,size,size,stream\n"); },
              is_refused_with("'size' twice"));
  EXPECT_THAT([] { trace_of("# tallyalloc trace 5\n" + kClean); },
              is_refused_with("format '5' is unknown"));
  EXPECT_THAT([] { trace_of(std::string(3 << 20, 'x')); }, is_refused_with("longer than 1 MiB"));
  EXPECT_THAT([] { read_trace("/no/such/file"); }, is_refused_with("/no/such/file: cannot open"));
  EXPECT_THAT([] { read_trace(TALLY_TRACES); }, is_refused_with("Is a directory"));
}

TEST(TraceReader, RefusesGzipDataThatIsCutOffOrDamaged) {
  std::ifstream file(TALLY_TRACES "/gnn_sampled.csv.gz", std::ios::binary);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  EXPECT_EQ(trace_of(bytes).blocks, 16918);
  for (const std::size_t size : {bytes.size() / 2, bytes.size() - 1}) {
    EXPECT_THAT([&] { trace_of(bytes.substr(0, size)); }, is_refused_with("cut off"));
  }
  // What follows a whole member is padding, or is held to be another.
  EXPECT_EQ(trace_of(bytes + std::string(512, '\0')).blocks, 16918);
  EXPECT_THAT([&] { trace_of(bytes + "\x1F"); }, is_refused_with("cut off"));
  EXPECT_THAT([&] { trace_of(bytes + "\x1E" + bytes.substr(1)); }, is_refused_with("damaged"));
  bytes[bytes.size() - 6] ^= 1;
  EXPECT_THAT([&] { trace_of(bytes); }, is_refused_with("damaged"));
}

}  // namespace
}  // namespace tally::test
