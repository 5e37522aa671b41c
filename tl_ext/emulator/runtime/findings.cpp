// Folds the findings of one kind in one buffer together, and lists them for checks.py.
#include <unistd.h>

#include <fstream>
#include <map>
#include <set>

#include "checks.h"

namespace emu {
namespace {

struct Finding {
  std::string words;
  std::vector<long> indices;
  long count;
  int line;
  std::set<int> threads, lines;
};

std::map<std::pair<std::string, std::string>, Finding> findings;

}  // namespace

std::string thread_name(int thread, int line) { return text("thread %d, at line %d,", in_its_block(thread), line); }

void report(const char* kind, const std::string& buffer, const std::vector<long>& indices, int thread, int line,
            const std::function<std::string()>& words) {
  Finding& finding = findings[{kind, buffer}];
  if (!finding.count++) {
    finding.words = "in " + block_name(thread < 0 ? own_rank : rank_of(thread)) + ", " + words();
    finding.indices = indices, finding.line = line;
  }
  if (thread >= 0) finding.threads.insert(in_its_block(thread)), finding.lines.insert(line);
}

void report_guard(const char* buffer, bool writes, std::initializer_list<long> indices) {
  report("guard", buffer, indices, thread(), now().line, [&] {
    return thread_name(thread(), now().line) +
           (writes ? " would write {}, outside it, and TileLang's guard drops the value"
                   : " would read {}, outside it, and TileLang's guard gives 0");
  });
}

void save_findings() {
  std::ofstream file("findings");
  for (const auto& [key, finding] : findings) {
    const auto list = [&](const auto& numbers) {
      file << '\t';
      for (const long number : numbers) file << number << ' ';
    };
    file << key.first << '\t' << key.second << '\t' << finding.count << '\t' << finding.line;
    list(finding.indices), list(finding.threads), list(finding.lines);
    file << '\t' << finding.words << '\0';
  }
  save_patterns();
}

void stop_checking() {
  constexpr int stopped_at_a_finding = 3;
  save_findings();
  _exit(stopped_at_a_finding);
}

}  // namespace emu
