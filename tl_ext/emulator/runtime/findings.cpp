// Folds the findings of one kind in one buffer together, and lists them for checks.py.
#include <unistd.h>

#include <map>
#include <set>

#include "checks.h"

namespace emu {
namespace {

struct Finding {
  std::string words, indices;
  long count;
  int line;
  std::set<int> threads, lines;
};

std::map<std::string, Finding> findings;  // By the kind and the buffer, with a tab between.

template <class Numbers> std::string listed(const Numbers& numbers) {
  std::string field = "\t";
  for (const long number : numbers) field += text("%ld ", number);
  return field;
}

}  // namespace

std::string thread_name(int thread, int line) { return text("thread %d, at line %d,", in_its_block(thread), line); }

void report(const char* kind, const std::string& buffer, std::initializer_list<long> indices, int thread, int line,
            Callback<std::string()> words) {
  Finding& finding = findings[kind + ('\t' + buffer)];
  if (!finding.count++) {
    finding.words = "in " + block_name(thread < 0 ? own_rank : rank_of(thread)) + ", " + words();
    finding.indices = listed(indices), finding.line = line;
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
  std::string entries;
  for (const auto& [key, finding] : findings) {
    entries += key + text("\t%ld\t%d", finding.count, finding.line);
    entries += finding.indices + listed(finding.threads) + listed(finding.lines);
    entries += '\t' + finding.words + '\0';
  }
  save("findings", entries);
  save_patterns();
}

void stop_checking() {
  constexpr int stopped_at_a_finding = 3;
  save_findings();
  _exit(stopped_at_a_finding);
}

}  // namespace emu
