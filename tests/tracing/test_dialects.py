import json
import math

import pytest

import millstream as ms
from support.traces import by_name, kernel, on_host, profile, shared, streams_of, write_events


@pytest.fixture
def load(tmp_path):
    return lambda *events, **options: ms.load_trace(
        write_events(tmp_path / "trace.json", events), **options
    )


def track(pid, process, threads):
    names = [("process_name", 0, process), *(("thread_name", *each) for each in threads.items())]
    return [
        {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}
        for kind, tid, name in names
    ]


def event(pid, tid, name, start, length, category=None, **args):
    times = {"ts": start, "dur": length}
    return {"ph": "X", "cat": category, "pid": pid, "tid": tid, "name": name, **times, "args": args}


def launch(start, correlation):
    return event(99, 99, "cudaLaunchKernel", start, 1, "cuda_runtime", correlation=correlation)


def test_real_profiles_give_the_known_figures(tmp_path):
    for name, expected in json.loads(shared("traces/expected.json").read_text()).items():
        trace = ms.load_trace(shared(f"traces/{name}"))
        [rank] = trace.summary().ranks
        assert sorted(stream.busy_us for stream in rank.streams) == expected["busy_us"], name
        assert rank.overlap_pct == pytest.approx(expected["overlap_pct"], abs=0.001), name
        assert ms.load_trace(*trace.save(tmp_path / "t.json")).summary() == trace.summary(), name


def test_real_profiles_give_the_known_steps_and_communication():
    for name, expected in json.loads(shared("traces/expected_analysis.json").read_text()).items():
        trace = ms.load_trace(shared(f"traces/{name}"))
        summary = trace.summary()
        for rank, known in zip(summary.ranks, expected.get("gpus", [expected]), strict=True):
            for figure in ("compute_us", "communication_us", "exposed_communication_us"):
                assert getattr(rank, figure) == pytest.approx(known[figure]), name
            assert {step.name: step.busy_us for step in rank.steps} == known.get("step_busy_us", {})
        assert "Left out" not in str(summary), name
        assert summary.duration_us <= expected.get("duration_us_at_most", math.inf), name
        assert trace.what_if({".": 1}).summary().duration_us == summary.duration_us, name


def test_the_profilers_own_span_is_no_part_of_the_run(load):
    session = event("Spans", "PyTorch Profiler", "PyTorch Profiler (0)", 0, 900, "Trace")
    assert load(session, kernel("gemm", 500, 10)).summary().duration_us == 10


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("void (anonymous namespace)::multimem_all_reduce_kernel<half, 8>(half*)", "collective"),
        ("void vllm::cross_device_reduce_2stage<half, 4>(vllm::RankData*)", "collective"),
        ("two_shot_all_reduce_kernel_inplace", "collective"),
        ("nvshmemi_proxy_rma_entrypoint", "collective"),
        ("void deep_ep::intranode::dispatch<8, 768>(int4*)", "collective"),
        ("void dpsk::ep::internode::combine_ll<3>(void*)", "collective"),
        ("void dpsk::ep::internode::cached_notify<false>(int, int)", "collective"),
        ("void deep_ep::intranode::barrier<8>(int**, int)", "collective"),
        ("deep_ep::internode_ll::clean_low_latency_buffer<256>(int*)", "collective"),
        ("void dpsk::ep::cuda::get_dispatch_layout<256, 32, 8>(long const*)", "kernel"),
        ("void cdpsk::ep::CUB_200200::DeviceScanKernel<int>(int*)", "kernel"),
        ("void deep_ep::layout::get_dispatch_layout<256>(long const*)", "kernel"),
        ("void moe::dispatch_and_combine<float>(ncclDevComm, nvshmem_team_t)", "kernel"),
        ("void at::native::vectorized_gather_kernel<16>(char*)", "kernel"),
    ],
)
def test_communication_is_told_by_the_kernels_own_name(load, name, category):
    trace = load(kernel(name, 0, 10))
    assert trace.tasks()[0].category == category
    assert "--communication" not in str(trace.summary())


def test_a_kernel_that_only_looks_like_communication_gets_a_note(load):
    events = kernel("void ourAllReduce<int>(int*)", 0, 10), kernel("small_reduce", 10, 10)
    [note] = [note for note in load(*events).summary().notes if "--communication" in note]
    assert "ourAllReduce" in note and "small_reduce" not in note
    assert "--communication" not in str(load(*events, communication="ourAll").summary())


def test_a_tpus_ops_are_told_by_their_hlo_category(load):
    ops = {
        "fusion.1": ("loop fusion", "kernel"),
        "fusion.2": ("all-reduce fusion", "collective"),
        "copy-done.3": ("copy-done", "copy"),
        "all-gather-start": ("async-start", "collective"),
        "collective-permute.4": (None, "collective"),
        "reduce.5": ("reduce", "kernel"),
    }
    trace = load(
        *track(1, "/device:TPU:0", {1: "XLA Ops"}),
        event(1, 1, "while.7", 0, 60, hlo_category="while"),
        *(event(1, 1, op, 10 * n, 10, hlo_category=ops[op][0]) for n, op in enumerate(ops)),
    )
    assert {task.name: task.category for task in trace.tasks()} == {op: ops[op][1] for op in ops}
    assert trace.summary().ranks[0].exposed_communication_us == 30


def test_a_profile_without_a_device_is_summed_up_by_its_threads(tmp_path):
    trace = profile(
        tmp_path,
        on_host("ProfilerStep#1", 0, 100, "user_annotation"),
        on_host("aten::linear", 0, 40),
        on_host("aten::addmm", 5, 30),
        on_host("gloo:all_reduce", 30, 50, "user_annotation", thread=100),
        on_host("aten::copy_", 70, 5, thread=100),
    )
    summary = trace.summary()
    [rank] = summary.ranks
    assert [(thread.slices, thread.busy_us) for thread in rank.threads] == [(3, 40), (2, 50)]
    assert (rank.compute_us, rank.communication_us, rank.exposed_communication_us) == (40, 50, 40)
    assert [(step.busy_us, step.exposed_communication_us) for step in rank.steps] == [(80, 40)]
    assert [op.name for op in summary.top_ops] == ["gloo:all_reduce", "aten::linear"]
    assert str(summary).startswith("5 slices on 2 host threads in 100.0 us")
    assert trace.tasks() == rank.streams == []


def test_pytorch_work_is_kernels_and_copies_and_only_kernels_hide_communication(load):
    trace = load(
        kernel("gemm", 0, 10),
        kernel("overlapping gemm", 5, 10),
        kernel("Memcpy HtoD", 15, 10, category="gpu_memcpy"),
        kernel("Stream Sync", 0, 100, category="cuda_sync"),
        kernel("nccl:all_reduce", 0, 100, category="gpu_user_annotation"),
        kernel("ncclDevKernel_AllReduce", 10, 20, stream=20),
    )
    busy = {name: stream.busy_us for name, stream in streams_of(trace).items()}
    assert busy == {"stream 7": 25, "stream 20": 20}
    assert trace.summary().ranks[0].overlap_pct == 25


def test_other_accelerators_are_known_by_their_stream(load):
    trace = load(
        kernel("job", 0, 10, category="mtia_ccp_events"),
        kernel("dma_request", 10, 10, category="mtia_ccp_events"),
        kernel("enqueue", 0, 50, category="mtia_runtime"),
        event(0, 17, "update", 0, 5, type="cuLaunchKernel"),
    )
    categories = {name: task.category for name, task in by_name(trace).items()}
    assert categories == {"job": "kernel", "dma_request": "copy", "update": "kernel"}


@pytest.mark.parametrize("category", ["mtia_ccp_events", "kernel"])
@pytest.mark.parametrize(
    ("wait", "record"),
    [
        ("event_wait", "event_record"),
        ("StreamWaitEvent", "RecordEvent"),
        ("NOTIFY_WAIT", "NOTIFY_RECORD"),
    ],
)
def test_an_accelerators_waits_are_idle_time(load, category, wait, record):
    trace = load(
        kernel("wait_and_add", 0, 80, 1, category),
        kernel(record, 80, 1, 1, category),
        kernel(wait, 0, 81, 2, category),
        kernel("pe_exe", 81, 10, 2, category),
    )
    assert list(by_name(trace)) == ["wait_and_add", "pe_exe"]
    assert trace.summary().ranks[0].compute_us == 90
    assert streams_of(trace)["stream 2"].idle_by_reason_us == {"event": 81}


def test_communication_patterns_can_be_added(load):
    events = kernel("gemm", 0, 10), kernel("fabric::exchange", 5, 10, stream=8)
    assert load(*events).summary().ranks[0].overlap_pct is None
    assert load(*events, communication="fabric").summary().ranks[0].overlap_pct == 50
    with pytest.raises(ms.UsageError, match="regular expression"):
        load(*events, communication=["("])


def test_launches_and_event_waits_explain_idle_time(load):
    wait = {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 2, "correlation": 4}
    trace = load(
        *(launch(0, 1), kernel("producer", 2, 48, correlation=1)),
        *(launch(5, 3), kernel("after the event", 50, 5, correlation=3)),
        kernel("Stream Wait Event", 8, 1, stream=8, category="cuda_sync", **wait),
        *(launch(10, 5), kernel("consumer", 53, 7, stream=8, correlation=5)),
    )
    assert by_name(trace)["consumer"].after == {by_name(trace)["producer"].id: "event"}
    idle = streams_of(trace)["stream 8"].idle_by_reason_us
    assert idle == {"host": 10, "event": 40, "unknown": 3}
    assert [task.name for task in trace.critical_path()] == ["producer", "consumer"]


def test_what_a_profile_does_not_record_is_not_guessed(load):
    trace = load(kernel("a", 0, 10), kernel("b", 10, 10, stream=8))
    assert streams_of(trace)["stream 8"].idle_by_reason_us == {"unknown": 10}
    assert trace.critical_path() is None
    assert "No critical path" in str(trace.summary())


@pytest.mark.parametrize("process", ["HCCL", "Communication"])
def test_ascend_times_are_exact_and_its_metadata_may_come_last(load, process):
    def task(name, start, length, kind):
        return event(3, 2, name, f"17000000000000{start}", length, **{"Task Type": kind})

    trace = load(
        task("conv", "00.001", 0.002, "AI_CORE"),
        task("fused", "00.002", 9.999, "KERNEL_MIX_AIC"),
        task("wait", "10.001", 5, "NOTIFY_WAIT"),
        task("copy", "15.001", 5, "SDMA_SQE"),
        event(4, 0, "hcom_allReduce", "1700000000000005.001", 15),
        event(4, 1, "Memcpy", "1700000000000000.001", 20),
        *track(3, "Ascend Hardware", {2: "Stream 2"}),
        *track(4, process, {0: "Group 1 Communication", 1: "Plane 0"}),
    )
    [rank] = trace.summary().ranks
    [stream] = rank.streams
    assert (stream.tasks, stream.busy_us, stream.idle_by_reason_us) == (3, 15, {"event": 5})
    assert rank.overlap_pct == pytest.approx(100 / 3)
    assert trace.summary().top_kernels[0].name == "hcom_allReduce"


def test_jax_streams_leave_out_derived_lanes_and_overlap_is_per_device(load):
    trace = load(
        *track(1, "/device:GPU:0", {1: "Stream #1(Compute)", 2: "Stream #2(Memcpy)", 3: "XLA Ops"}),
        *track(2, "/device:GPU:1", {1: "Stream #1(Compute)"}),
        event(1, 1, "ncclDevKernel_AllGather", 0, 10),
        event(1, 2, "MemcpyH2D", 0, 10),
        event(1, 3, "all-gather", 0, 10),
        event(2, 1, "fusion", 0, 10),
        {},
    )
    assert [task.category for task in trace.tasks()] == ["collective", "copy", "kernel"]
    assert trace.summary().ranks[0].overlap_pct == 0


def test_begins_pair_with_ends_and_the_unclosed_run_to_the_end(load, tmp_path):
    marks = [("E", 1, 0), ("B", 1, 1), ("B", 2, 2), ("B", 1, 3), ("E", 1, 4), ("B", 1, 4),
             ("E", 1, 6), ("E", 2, 9)]  # fmt: skip
    trace = load(*({"ph": ph, "name": f"at {ts}", "tid": tid, "ts": ts} for ph, tid, ts in marks))
    events = json.loads(trace.save(tmp_path / "out.json")[0].read_text())["traceEvents"]
    slices = {e["name"]: (e["dur"], e["args"]["state"]) for e in events if e["ph"] == "X"}
    assert slices == {
        "at 1": (8, "running"), "at 2": (7, "ok"), "at 3": (1, "ok"), "at 4": (2, "ok")
    }  # fmt: skip
    assert trace.tasks() == []


def test_pytorch_memory_events_become_the_curve(load, tmp_path):
    sizes = {"Total Allocated": 512, "Total Reserved": 2048, "Device Type": 1, "Device Id": 0}
    trace = load(kernel("a", 10, 10), {"ph": "i", "name": "[memory]", "ts": 12, "args": sizes})
    events = json.loads(trace.save(tmp_path / "out.json")[0].read_text())["traceEvents"]
    [sample] = [event for event in events if event["name"] == "memory"]
    assert (sample["ts"], sample["args"]) == (2, {"in_use": 512, "reserved": 2048})


def test_a_stray_event_at_time_zero_does_not_overflow_the_figures(load):
    late = [kernel("k", 1_700_000_000_000_000, 3, stream=stream) for stream in range(10)]
    trace = load(event(9, 9, "stray", 0, 1), *late)
    assert [stream.busy_us for stream in streams_of(trace).values()] == [3] * 10
