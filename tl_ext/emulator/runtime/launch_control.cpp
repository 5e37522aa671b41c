// Cluster launch control. A cluster may take over a few of those after it, so that most grids start several.
#include "checks.h"

namespace emu {
namespace {

constexpr int most_cancels = 3;
int cancels;

const EachCluster cancels_of_each_cluster([] { cancels = 0; });

}  // namespace

void try_cancel(void* response, const void* barrier, bool multicasts) {
  check(response, sizeof(Cancelled), "writes", Space::shared);
  Cancelled answer;
  memset(&answer, poison, sizeof(answer));
  answer.is_cancelled = cancels++ < most_cancels && take_cluster(answer.first_block);
  for (const int rank : receivers(response, multicasts ? (1 << cluster_size) - 1 : no_multicast)) {
    void* target = in_block(rank, response);
    send({target, sizeof(answer), Proxy::async}, barrier, "has a cancellation answered in",
         [=](Event) { memcpy(target, &answer, sizeof(answer)); });
  }
}

}  // namespace emu
