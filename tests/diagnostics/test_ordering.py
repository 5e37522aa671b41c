"""The findings that no wrong result shows: missing fences, waits for the kernel ahead, and lanes that do not run."""

import pytest
import tilelang.language as T
import torch
from cases import one_in, sampled, skip_unless_runs
from faults import checked_without, skipping_checker, without
from faulty_kernels import BY_HAND, F32

import tl_ext
from tl_ext.intrinsics import WarpgroupEmitter


def found(program, target="sm_90a"):
    return {(each.kind, each.buffer, each.is_fault) for each in tl_ext.check(program, target).findings}


def bulk_store(fence, is_copied=False):
    """TileLang does not see the copy, and so adds no fence of its own."""

    @T.prim_func
    def main(X: T.Tensor((128,), F32), Y: T.Tensor((128,), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.Kernel(1, threads=128):
            t, line = T.get_thread_binding(), T.alloc_shared((128,), F32)
            if fence == "before the store":
                T.fence_proxy_async()
            if is_copied:
                T.ptx_cp_async(T.access_ptr(line[t], "w", extent=1), T.access_ptr(X[127 - t], "r", extent=1), 1)
                T.ptx_commit_group()
                T.ptx_wait_group(0)
            else:
                line[t] = X[127 - t]
            if fence == "each writer" or (t < 96 if fence == "some writers" else False):
                T.fence_proxy_async()
            T.sync_threads()
            if t == {"the issuer": 0, "a bystander": 64}.get(fence, -1):
                T.fence_proxy_async()
            if t == 0:
                T.call_extern("handle", "tl::tma_store", T.access_ptr(Y, "w"), T.access_ptr(line, "r"), 512)
                T.tma_store_arrive()
                T.tma_store_wait(0)

    return main


FENCES = ["the issuer", "none", "each writer", "before the store", "some writers", "a bystander"]


@pytest.mark.parametrize("fence", one_in(4, FENCES))
def test_a_proxy_fence_must_lie_between_a_store_and_tma(fence):
    is_right = fence in ("each writer", "the issuer")
    assert found(bulk_store(fence)) == (set() if is_right else {("missing_fence", "line", True)})


@pytest.mark.exhaustive
def test_after_cp_async_its_lack_is_a_warning():
    assert found(bulk_store("none", is_copied=True)) == {("missing_fence", "line", False)}
    assert found(bulk_store("each writer", is_copied=True)) == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize("waits", [False, True])
def test_a_second_arrival_at_an_open_barrier(waits):
    @T.prim_func
    def main(Y: T.Tensor((64,), F32)):
        with T.Kernel(1, threads=64):
            for _ in T.serial(2):
                if T.get_thread_binding() < 32:
                    T.named_barrier_arrive(1, 64)
                else:
                    T.sync_threads(1, 64)
                if waits:
                    T.sync_threads()
            Y[T.get_thread_binding()] = 1

    assert found(main) == (set() if waits else {("deadlock", "barrier 1", True)})


@pytest.mark.exhaustive
def test_an_mbarriers_init_needs_a_fence_and_a_barrier():
    checker = skipping_checker(bulk_load(is_fenced=True), r"fence_barrier_init|fence_proxy|syncthreads", "sm_90a")
    intact, lines = without([], checker)
    fences, barriers = lines[::2], lines[1::2]
    assert intact.findings == []
    assert ("missing_fence", "full") in {(each.kind, each.buffer) for each in without(fences, checker)[0].faults}
    assert ("uninitialised", "full") in {(each.kind, each.buffer) for each in without(barriers, checker)[0].faults}


def bulk_load(is_fenced):
    @T.prim_func
    def main(X: T.Tensor((128,), F32), Y: T.Tensor((128,), F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.Kernel(1, threads=128):
            t, line, full = T.get_thread_binding(), T.alloc_shared((128,), F32), T.alloc_barrier(1)
            line[t] = 0
            if is_fenced:
                T.fence_proxy_async()
            T.sync_threads()
            if t == 0:
                T.mbarrier_arrive_expect_tx(full, 512)
                T.call_extern("handle", "tl::tma_load", T.access_ptr(line, "w"), T.access_ptr(X, "r"), full[0], 512)
            T.mbarrier_wait_parity(full, 0)
            Y[t] = line[t]

    return main


@pytest.mark.parametrize("is_fenced", one_in(2, [False, True]))
def test_tma_may_not_overtake_a_store(is_fenced):
    assert found(bulk_load(is_fenced)) == (set() if is_fenced else {("missing_fence", "line", True)})


def test_wgmma_needs_both_fences_and_its_registers():
    emitter = WarpgroupEmitter("float16", F32, tile=(64, 64, 32), warps=(4, 1), target="sm_90a")

    @T.prim_func
    def main(A: T.Tensor((64, 32), "float16"), B: T.Tensor((64, 32), "float16"), C: T.Tensor((64, 64), F32)):
        with T.Kernel(1, threads=128):
            b, a, acc = T.alloc_shared((64, 32), "float16"), emitter.alloc_a(), emitter.alloc_acc()
            T.clear(acc)
            T.copy(B, b)
            for step in T.serial(emitter.k_steps):
                emitter.ldmatrix_a(a, A, step)
                emitter.mma(a, b, acc, step=step)
                emitter.wait(acc)
            T.copy(acc, C)

    intact, reports = checked_without(main, r"fence_proxy_async|warpgroup_arrive|warpgroup_wait")
    assert intact.faults == []
    proxy, arrive, wait = ({(each.kind, each.buffer) for each in report.faults} for report in reports.values())
    assert proxy == {("missing_fence", "b")}
    assert arrive == {("missing_fence", "a"), ("missing_fence", "acc")}
    assert {("race", "a"), ("race", "acc")} <= wait


def clearing_a_tile(warpgroups=1, clearer=0, waits=True):
    """One warp clears B's tile with no barrier after the product. The block's last warp comes late to that."""
    tile, warps = (64 * warpgroups, 64, 64), (4 * warpgroups, 1)
    emitter = WarpgroupEmitter("float16", F32, tile=tile, warps=warps, target="sm_90a")

    @T.prim_func
    def main(A: T.Tensor((tile[0], 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor(tile[:2], F32)):
        T.annotate_pass_configs(BY_HAND)
        with T.Kernel(1, threads=emitter.threads):
            t, b, acc = T.get_thread_binding(), T.alloc_shared((64, 64), "float16"), emitter.alloc_acc()
            a = emitter.as_operand(A)
            T.copy(B, b)
            T.fence_proxy_async()
            T.sync_threads()
            if t >= emitter.threads - 32:
                T.call_extern("handle", "__nanosleep", 50_000)
            emitter.mma(a, b, acc, clear=True)
            if waits:
                emitter.wait(acc)
            if t // 32 == clearer:
                for i in T.serial(128):
                    b[i // 2, i % 2 * 32 + t % 32] = 0
            emitter.wait(acc)
            T.copy(acc, C)

    return main


def assert_product(run, device):
    a, b = torch.randint(-2, 3, (2, 64, 64), device=device).half()
    run(a, b, c := torch.full((64, 64), torch.nan, device=device))
    assert torch.equal(c.double(), a.double() @ b.double().T)


@pytest.mark.parametrize("clearer", one_in(3, [1, 0, 3]))
def test_one_warps_wait_frees_its_warpgroups_tile(clearer):
    assert tl_ext.check(clearing_a_tile(clearer=clearer)).faults == []
    assert_product(tl_ext.compile(clearing_a_tile(clearer=clearer)).emulate, "cpu")


@pytest.mark.cuda
def test_one_warps_wait_frees_its_warpgroups_tile_on_a_gpu():
    skip_unless_runs("sm_90a")
    assert_product(tl_ext.compile(clearing_a_tile()), "cuda")


@pytest.mark.parametrize(
    "options",
    one_in(4, [{"warpgroups": 2}, {"warpgroups": 2, "clearer": 7}, {"waits": False}, {"waits": False, "clearer": 3}]),
    ids=str,
)
def test_a_tile_is_not_free_before_each_warpgroup_has_waited(options):
    assert [(each.kind, each.buffer) for each in tl_ext.check(clearing_a_tile(**options)).faults] == [("race", "b")]


@T.macro
def dependent(tensors, steps):
    """A kernel that takes these steps: Read, Write, wait (Sync) and Trigger."""
    with T.Kernel(2, threads=32) as block:
        at, value = block * 32 + T.get_thread_binding(), T.alloc_var(F32)
        for step in list(steps):
            if step == "R":
                value = tensors[0][63 - at]
            elif step == "W":
                tensors[1][at] = value + 1
            elif step == "S":
                T.pdl_sync()
            else:
                T.pdl_trigger()


CHAINS = {  # The first kernel takes X to U, the second U to V, and the third V to X.
    "RSW": {("missing_wait", "X", False)},
    "RWS": {("missing_wait", "X", False), ("missing_wait", "U", False)},
    "TRW RSW": {("missing_wait", "U", True)},
    "TRW SRW": set(),
    "TRW RW": set(),
    "TSRW TSRW WS": {("missing_wait", "X", True)},
    "TSRW STRW WS": set(),
}


@pytest.mark.parametrize("chain", one_in(2, CHAINS))
def test_a_dependent_launch_must_wait(chain):
    """A second kernel that triggers only after its own wait keeps the third away from the first."""

    @T.prim_func
    def main(X: T.Tensor((64,), F32), U: T.Tensor((64,), F32), V: T.Tensor((64,), F32)):
        for tensors, steps in list(zip(((X, U), (U, V), (V, X)), chain.split(), strict=False)):
            dependent(tensors, steps)

    assert found(main) == CHAINS[chain]


def warp_sum(threads):
    @T.prim_func
    def main(X: T.Tensor((threads,), F32), Y: T.Tensor((threads,), F32)):
        with T.Kernel(1, threads=threads):
            Y[T.get_thread_binding()] = T.warp_reduce_sum(X[T.get_thread_binding()])

    return main


@pytest.mark.parametrize("target", one_in(2, ["sm_80", "gfx942"]))
def test_a_reduction_in_a_partial_warp(target):
    assert found(warp_sum(20), target) == {("absent_lane", "", True)}
    assert found(warp_sum(64), target) == set()


SHUFFLES = {(0xFFFFFFFF, 16): True, (0xFFFF, 16): False, (0xFFFF, 8): None, (0xFFFFFFFF, 8): None}


@pytest.mark.parametrize(("mask", "distance"), sampled(SHUFFLES, [(0xFFFF, 16)]))
def test_a_shuffle_from_a_lane_that_has_ended(mask, distance):
    @T.prim_func
    def main(X: T.Tensor((16,), F32), Y: T.Tensor((16,), F32)):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            if lane < 16:
                Y[lane] = T.shfl_xor(X[lane], distance, mask=mask)

    is_fault = SHUFFLES[mask, distance]
    assert found(main, "sm_80") == (set() if is_fault is None else {("absent_lane", "", is_fault)})


@pytest.mark.exhaustive
def test_a_shuffle_whose_mask_leaves_out_lanes_that_run():
    @T.prim_func
    def main(X: T.Tensor((32,), F32), Y: T.Tensor((32,), F32)):
        with T.Kernel(1, threads=32):
            Y[T.get_thread_binding()] = T.shfl_xor(X[T.get_thread_binding()], 16, mask=0xFFFF)

    assert found(main, "sm_80") == {("absent_lane", "", True), ("absent_lane", "", False)}


@pytest.mark.parametrize("is_reduced", [False, True])
def test_lanes_may_store_the_same_value(is_reduced):
    @T.prim_func
    def main(X: T.Tensor((2, 32), F32), Y: T.Tensor((2,), F32)):
        with T.Kernel(2, threads=64) as row:
            value = X[row, T.get_thread_binding() % 32]
            Y[row] = T.warp_reduce_max(value) if is_reduced else value

    assert found(main, "sm_80") == (set() if is_reduced else {("overwritten", "Y", True)})
